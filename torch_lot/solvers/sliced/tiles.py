"""Lay rows of weights side by side, so that one load takes a point's weight in ``LANES`` rows."""

from typing import Any

import numpy as np
from numpy import ndarray

from ..jit.cache import compiled
from ..jit.lanes import LANES, full, load, magnitude, maximum, positive_bits, store
from ..jit.memory import SQUARE, Heap, blank, square_to_tile
from ..jit.steps import step
from ..jit.team import claims, together


@step
def _task(
    heap: Heap, cursor: ndarray, weights: ndarray, tiles: ndarray, lit: ndarray, sums: ndarray
) -> None:
    rows, count = blank(heap, np.intp, (LANES,)), weights.shape[1]
    for t in claims(cursor):
        for lane in range(LANES):  # the last row fills any spare lanes
            rows[lane] = min(t * LANES + lane, len(weights) - 1)
        tile, mass, lack = tiles[t], full(sums, 0.0), full(tiles, 0.0)
        for start in range(0, count, SQUARE):
            for lane in range(0, LANES if start + SQUARE <= count else 0, SQUARE):
                square_to_tile(weights, rows, start, tile, lane)
            for i in range(start, min(start + SQUARE, count)):
                for lane in range(0 if start + SQUARE <= count else LANES):
                    tile[i, lane] = weights[rows[lane], i]
                own = load(tile, (i, 0))
                mass, lack = mass + own, maximum(0.0 - own, lack)
                lit[t, i] = positive_bits(magnitude(own)) != 0
        store(sums, (0, t * LANES), mass)
        store(sums, (1, t * LANES), lack)


@compiled
def tile_rows(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """Takes the weights ``(rows, n)``, and fills three arrays.

    They are the tiles ``(tiles, n, LANES)``; whether a point has weight in any of a tile's rows;
    and each row's mass, and by how much its least weight is below zero, ``(2, tiles * LANES)``.
    """
    return together(launcher, threads, _task, arguments)
