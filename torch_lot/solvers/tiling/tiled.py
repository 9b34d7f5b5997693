"""One measure in a thread's own memory, in tiles of ``LANES`` points that lie along the lanes."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..jit.lanes import LANES
from ..jit.memory import (
    SQUARE,
    Heap,
    blank,
    runs,
    square_from_tile,
    square_to_tile,
    tile_array,
)
from ..jit.steps import separate_step, step

WEIGHTY, WEIGHTLESS, EVERY = 1, 2, 3  # kinds of point to select


class Tiled(NamedTuple):
    """The last tile is filled up with weightless copies of the last point."""

    points: ndarray  # (tiles, at least d, LANES)
    weights: ndarray  # (tiles, 1, LANES)
    radii: ndarray  # (tiles, LANES)
    places: ndarray  # where each point lies in its row
    centre: ndarray  # (2, d): a rough one, and what that leaves
    spare: ndarray  # (at least d, LANES)


@step
def allocate_tiled(heap: Heap, dtype: Any, length: int, count: int, dim: int) -> Tiled:
    """Room for ``count`` points that are selected from ``length``."""
    tiles = runs(count, LANES)
    return Tiled(
        tile_array(heap, dtype, tiles, dim),
        blank(heap, dtype, (tiles, 1, LANES)),
        blank(heap, dtype, (tiles, LANES)),
        blank(heap, np.intp, (length + LANES,)),
        blank(heap, dtype, (2, dim)),
        blank(heap, dtype, (dim + 3, LANES)),
    )


@step
def select(places: ndarray, weights: ndarray, kinds: int) -> int:
    """List the places of some kinds of point; return their count. Bad weights count as weighty."""
    count = 0
    for i in range(len(weights)):
        places[count] = i
        count += (kinds >> (weights[i] == 0)) & 1
    for i in range(count, count + LANES):
        places[i] = places[count - 1] if count else 0
    return count


@separate_step
def gather(tiled: Tiled, points: ndarray, weights: ndarray, start: int, stop: int) -> int:
    """Copy in ``start:stop`` of the selected points ``(n, d)``; return the number of tiles."""
    count, dim = stop - start, points.shape[1]
    tiles = runs(count, LANES)
    squared = dim - dim % SQUARE
    for t in range(tiles):
        tile, places = tiled.points[t], tiled.places[start + t * LANES :]
        for lane in range(0, LANES, SQUARE):
            for k in range(0, squared, SQUARE):
                square_to_tile(points, places, k, tile, lane)
        for k in range(squared, dim):
            for lane in range(LANES):
                tile[k, lane] = points[places[lane], k]
        for lane in range(LANES):
            real = t * LANES + lane < count
            tiled.weights[t, 0, lane] = weights[places[lane]] if real else 0
    return tiles


@separate_step
def scatter(tile: ndarray, places: ndarray, t: int, count: int, out: ndarray) -> None:
    """Copy the values for tile ``t`` of ``count`` selected points to their rows of ``out``."""
    dim, lanes, places = out.shape[1], min(count - t * LANES, LANES), places[t * LANES :]
    squared = dim - dim % SQUARE
    for lane in range(0, lanes, SQUARE):
        for k in range(0, squared, SQUARE):
            square_from_tile(out, places, k, tile, lane)
    for k in range(squared, dim):
        for lane in range(lanes):
            out[places[lane], k] = tile[k, lane]
