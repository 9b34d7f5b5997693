"""Find a row in a :data:`~.rows.Chunk`, inside a kernel."""

import numpy as np
from numpy import ndarray

from ..jit.steps import step
from .rows import EMPTY, NEEDS_FALLBACK, SUCCESS, Chunk
from .tiled import WEIGHTY, Tiled, gather, select


@step
def longest(chunk: Chunk, cursor: ndarray) -> int:
    """The most points that any row left to claim stores."""
    offsets, most = chunk[2], 0
    for row in range(cursor[0], cursor[1]):
        most = max(most, offsets[row + 1] - offsets[row])
    return most


@step
def row_of(chunk: Chunk, row: int) -> tuple[ndarray, ndarray]:
    """Its points ``(n, d)`` and weights ``(n,)``."""
    points, weights, offsets, first = chunk
    start, length = offsets[row] - offsets[first], offsets[row + 1] - offsets[row]
    own = start if len(points) == len(weights) else 0
    return points[own : own + length], weights[start : start + length]


@step
def _weightless_are_finite(points: ndarray, weights: ndarray) -> bool:
    others = 0
    for i in range(len(weights)):
        for k in range(points.shape[1] if weights[i] == 0 else 0):
            others += not abs(points[i, k]) < np.inf
    return others == 0


@step
def read_row(tiled: Tiled, chunk: Chunk, row: int, most: int) -> tuple[int, int]:
    """Tile a row's points that have weight, unless there are too many.

    Returns their count, and ``SUCCESS`` or the outcome for a row that is not to be solved.
    """
    points, weights = row_of(chunk, row)
    count = select(tiled.places, weights, WEIGHTY)
    unseen = count < len(weights) and (len(chunk[0]) == len(chunk[1]) or row == chunk[3])
    if count > most or (unseen and not _weightless_are_finite(points, weights)):
        return count, NEEDS_FALLBACK
    gather(tiled, points, weights, 0, count)
    return count, SUCCESS if count else EMPTY
