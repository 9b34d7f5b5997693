"""Kernels for a target that is too large to store: each builds and uses one panel at a time.

The target is cut into parts, and each part has sums of its own, so that the number of threads
cannot change their rounding.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ....measures.numerics import BITS
from ...jit.cache import compiled
from ...jit.lanes import LANES, load, store
from ...jit.memory import Heap, tile_array
from ...jit.steps import step
from ...jit.team import claims, together
from ...tiling.tiled import (
    WEIGHTY,
    Tiled,
    allocate_tiled,
    gather,
    select,
)
from .gibbs import PANEL, Gibbs, allocate_gibbs, build, find_moments, sweep


class Stream(NamedTuple):
    """A standardised target and its kernel. It crosses into compiled code as a plain tuple."""

    points: ndarray  # (n, d)
    weights: ndarray  # (n,)
    length: int  # of a part
    slopes: ndarray  # (m, d)
    logits: ndarray  # (m,)
    scaling: ndarray  # (m,)


class Part(NamedTuple):
    """A run of a stream's points."""

    points: ndarray
    weights: ndarray
    size: int  # how many of them are selected


@step
def allocate_panel(heap: Heap, stream: Stream, tiles: int) -> tuple[Tiled, Gibbs]:
    """One thread's memory, with the reference in place."""
    size, dim = stream.slopes.shape
    tiled = allocate_tiled(heap, stream.points.dtype, stream.length, tiles * LANES, dim)
    work = allocate_gibbs(heap, tiled.points, tiled.weights, size, dim, False)
    for j in range(len(work.logits)):
        work.logits[j] = stream.logits[j] * BITS if j < size else -np.inf
        work.scaling[j] = stream.scaling[j] if j < size else 0.0
        for k in range(dim if j < size else 0):
            work.slopes[j, k] = stream.slopes[j, k]
    return tiled, work


@step
def select_part(stream: Stream, part: int, tiled: Tiled, kinds: int) -> Part:
    """Select some kinds of point in one part."""
    start, stop = part * stream.length, (part + 1) * stream.length
    points, weights = stream.points[start:stop], stream.weights[start:stop]
    return Part(points, weights, select(tiled.places, weights, kinds))


@step
def build_panel(tiled: Tiled, work: Gibbs, part: Part, start: int) -> int:
    """Build the kernel of the selected points from ``start`` on; return its number of tiles."""
    points, weights, count = part
    tiles = gather(tiled, points, weights, start, min(start + len(tiled.weights) * LANES, count))
    build(work, tiles, 1.0)
    return tiles


@step
def add_tiles(total: ndarray, more: ndarray) -> None:
    """Add tiles to the first lines of those of a total."""
    for t in range(len(total)):
        for k in range(total.shape[1]):
            store(total, (t, k, 0), load(total, (t, k, 0)) + load(more, (t, k, 0)))


@step
def _sums_task(heap: Heap, cursor: ndarray, given: Any, sums: ndarray, moments: ndarray) -> None:
    stream = Stream(*given)
    tiled, work = allocate_panel(heap, stream, PANEL)
    own = tile_array(heap, stream.points.dtype, len(work.sums), stream.points.shape[1])
    for number in claims(cursor):
        part = select_part(stream, number, tiled, WEIGHTY)
        for start in range(0, part.size, PANEL * LANES):
            tiles = build_panel(tiled, work, part, start)
            sweep(work, tiles, False, None)
            add_tiles(sums[number], work.sums)
            if moments.size:
                find_moments(work, tiles, own)
                add_tiles(moments[number], own)


@compiled
def stream_sums(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """Takes a stream, then each part's sums and moments in tiles. Moments may have no lines."""
    return together(launcher, threads, _sums_task, arguments)
