"""Standardise a block on the CPU, by the steps of :mod:`.compiled`, each row on one thread."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...measures.numerics import normalise
from ..jit.cache import compiled
from ..jit.lanes import LANES
from ..jit.memory import Heap
from ..jit.steps import step
from ..jit.team import claims, together
from ..jit.threads import arrays, share
from ..tiling.tiled import EVERY, Tiled, allocate_tiled, gather, select
from .compiled import standardise as standardise_tiles
from .standardised import Standardised

MASS, SCALE, VARIANCE, EXTENT = range(4)  # the rows of `numbers`


@step
def _row(tiled: Tiled, given: tuple[ndarray, ...], result: tuple[ndarray, ...], row: int) -> None:
    points, weights, centres, numbers, ordinary = result
    count = select(tiled.places, given[1][row], EVERY)
    tiles = gather(tiled, given[0][row % len(given[0])], given[1][row], 0, count)
    found = standardise_tiles(tiled, tiles, False)
    numbers[MASS, row], numbers[SCALE, row] = found.mass, found.scale
    numbers[VARIANCE, row], numbers[EXTENT, row] = found.variance, found.extent
    ordinary[row] = found.ordinary
    for k in range(centres.shape[1]):
        centres[row, k] = tiled.centre[0, k] + tiled.centre[1, k]
    for t in range(tiles):
        lanes = min(count - t * LANES, LANES)
        for lane in range(lanes):
            weights[row, t * LANES + lane] = tiled.weights[t, 0, lane]
        for k in range(centres.shape[1]):
            for lane in range(lanes):
                points[row, k, t * LANES + lane] = tiled.points[t, k, lane]


@step
def _rows(
    heap: Heap, cursor: ndarray, given: tuple[ndarray, ...], result: tuple[ndarray, ...]
) -> None:
    _, count, dim = given[0].shape
    tiled = allocate_tiled(heap, given[0].dtype, count, count, dim)
    for row in claims(cursor):
        _row(tiled, given, result, row)


@compiled
def _standardise(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    return together(launcher, threads, _rows, arguments)


def standardise(
    points: Tensor, weights: Tensor, dtype: torch.dtype
) -> tuple[Standardised, ndarray]:
    """The standardised rows, and which of them ``(b,)`` are not ordinary, and so are not done."""
    if weights.dtype == torch.float64 and dtype != torch.float64:  # they may be out of its range
        shares, mass = normalise(weights, dtype)
        result, suspect = standardise(points, shares, dtype)
        return result._replace(mass=mass), suspect
    given = arrays(points.to(dtype), weights.to(dtype))
    (rows, count), dim = weights.shape, points.shape[2]
    new = partial(np.empty, dtype=given[0].dtype)
    x, a, centres = new((rows, dim, count)), new((rows, count)), new((rows, dim))
    numbers, ordinary = new((4, rows)), np.empty(rows, bool)
    out = x, a, centres, numbers, ordinary
    share(_standardise, range(rows), (count + 8) * (dim + 1) // 8 + 1, given, out)
    fields = x, a, centres[..., None], numbers[SCALE, :, None, None], numbers[MASS, :, None]
    rest = numbers[VARIANCE], numbers[EXTENT], ordinary, ordinary.copy()
    return Standardised._make([*map(torch.from_numpy, (*fields, *rest)), None, None]), ~ordinary
