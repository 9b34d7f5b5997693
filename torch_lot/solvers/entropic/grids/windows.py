"""The compiled sweep, which forms only the terms that are near each target's largest.

The first and the last source that matter never move back as the target moves on. So the middle
target is done first, and each later one looks only between the windows of two that are done. A
tile of neighbouring lines shares one window, and runs in the lanes of a vector.

Logs and costs are split into a whole number of bits and a factor. Whole numbers add up exactly in
float32, however large the potentials, and a term then needs no exponential of its own.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ....measures.numerics import BITS
from ...jit.cache import compiled
from ...jit.elementary import exp2, floor, log, power_of_two
from ...jit.lanes import (
    LANES,
    full,
    if_above,
    is_double,
    load,
    maximum,
    numbered,
    positive_bits,
    store,
)
from ...jit.memory import Heap, blank
from ...jit.steps import separate_step, step
from ...jit.team import claims, together
from ...jit.threads import arrays, share
from ...tiling.rows import NUMPY
from ...tiling.tiled import scatter
from .sweeps import NOTHING

REACH, DOUBLE_REACH = 23.0, 51.0  # in bits: how far below the largest a term is still counted
LEAST = -100.0  # bits; no product of such a term is a denormal
LONGEST = 1500.0  # between a source and a target; whole costs beyond it need float64


class Sweep(NamedTuple):
    """The arguments and results of :func:`sweep`. ``like`` has the terms' precision."""

    logs: ndarray
    values: ndarray
    sources: ndarray
    targets: ndarray
    sums: ndarray
    means: ndarray
    like: ndarray


class Tile(NamedTuple):
    """One thread's lines, and its scratch space."""

    wholes: ndarray  # (m, LANES): the logs' whole bits
    factors: ndarray  # (m, LANES): 2 to the rest
    values: ndarray  # (k, m, LANES)
    sources: ndarray  # (m + LANES,)
    costs: ndarray  # (2, m + LANES): one target's whole bits, and 2 to minus the rest
    terms: ndarray  # (m, LANES), of the sources that matter to one target
    places: ndarray  # (m,), those sources
    windows: ndarray  # (n, 2), each target's first source, and one past its last
    found: ndarray  # (1 + k, n, LANES), the sums and then the means
    lines: ndarray  # (LANES,), their numbers


@step
def allocate_tile(heap: Heap, like: ndarray, kinds: int, size: int, count: int) -> Tile:
    """For up to ``size`` sources and ``count`` targets."""
    return Tile(
        wholes=blank(heap, like.dtype, (size, LANES)),
        factors=blank(heap, like.dtype, (size, LANES)),
        values=blank(heap, np.float64, (kinds, size, LANES)),
        sources=blank(heap, np.float64, (size + LANES,)),
        costs=blank(heap, like.dtype, (2, size + LANES)),
        terms=blank(heap, like.dtype, (size, LANES)),
        places=blank(heap, np.intp, (size,)),
        windows=blank(heap, np.intp, (count, 2)),
        found=blank(heap, np.float64, (1 + kinds, count, LANES)),
        lines=blank(heap, np.intp, (LANES,)),
    )


@step
def _read(job: Sweep, tile: Tile, start: int, width: int) -> None:
    size, lines = len(job.sources), job.logs.shape[1]
    real, nothing = width - numbered(job.logs), full(job.logs, NOTHING)
    flat, spare = job.logs.reshape(-1), tile.found[0, 0]
    for j in range(size + LANES):
        tile.sources[j] = job.sources[min(j, size - 1)]
    for lane in range(LANES):
        tile.lines[lane] = start + min(lane, width - 1)
    for j in range(size):
        at = j * lines + start
        if at + LANES <= len(flat):
            logs = load(flat, at)
        else:
            for lane in range(LANES):
                spare[lane] = flat[min(at + lane, len(flat) - 1)]
            logs = load(spare, 0)
        bits = if_above(real, full(flat, 0.0), logs, nothing) * BITS
        store(tile.wholes, (j, 0), floor(bits))
        store(tile.factors, (j, 0), exp2(full(job.like, bits - floor(bits))))
        for k in range(len(job.values)):
            for lane in range(LANES):
                tile.values[k, j, lane] = job.values[k, j, start + lane] if lane < width else 0.0


@step
def _sum(job: Sweep, tile: Tile, i: int, first: int, last: int) -> None:
    """Do target ``i``, whose sources lie from ``first`` up to ``last``, and note its window."""
    wholes, costs, top = tile.wholes, tile.costs, full(job.like, NOTHING * BITS)
    for j in range(first, last, LANES):
        gaps = load(tile.sources, j) - job.targets[i]
        bits = gaps * gaps * BITS
        store(costs, (0, j), floor(bits))
        store(costs, (1, j), exp2(full(job.like, floor(bits) - bits)))
    for j in range(first, last):
        top = maximum(top, load(wholes, (j, 0)) - costs[0, j])
    # An empty line has no term above this level, and so widens no window.
    level = maximum(top - (DOUBLE_REACH if is_double(job.like) else REACH), NOTHING / 2)
    total, count = full(job.like, 0.0), 0
    for j in range(first, last):
        scores = load(wholes, (j, 0)) - costs[0, j]
        if positive_bits(scores - level):
            terms = power_of_two(maximum(scores - top, LEAST))
            terms *= load(tile.factors, (j, 0)) * costs[1, j]
            if len(job.values):
                store(tile.terms, (count, 0), terms)
            total, tile.places[count], count = total + terms, j, count + 1
    tile.windows[i, 0] = tile.places[0] if count else last
    tile.windows[i, 1] = tile.places[count - 1] + 1 if count else first
    total = maximum(total, 1e-20)
    store(tile.found, (0, i, 0), full(tile.found, top) * (1 / BITS) + log(total))
    for k in range(len(job.values)):
        mean, mass = full(tile.found, 0.0), full(tile.found, 1e-20)
        for c in range(count):
            terms = full(tile.found, load(tile.terms, (c, 0)))
            mean, mass = mean + load(tile.values, (k, tile.places[c], 0)) * terms, mass + terms
        store(tile.found, (1 + k, i, 0), mean / mass)


@step
def _bisect(job: Sweep, tile: Tile) -> None:
    count, stride = len(job.targets), 1
    while 2 * stride <= count:
        stride *= 2
    while stride:
        for i in range(stride - 1, count, 2 * stride):
            first = tile.windows[i - stride, 0] if i >= stride else 0
            last = tile.windows[i + stride, 1] if i + stride < count else len(job.sources)
            _sum(job, tile, i, first, last)
        stride //= 2


@separate_step
def sweep_tile(job: Sweep, tile: Tile, start: int) -> None:
    """Do the lines from ``start`` on."""
    width = min(job.logs.shape[1] - start, LANES)
    _read(job, tile, start, width)
    _bisect(job, tile)
    scatter(tile.found[0], tile.lines, 0, width, job.sums)
    for k in range(len(job.values)):
        scatter(tile.found[1 + k], tile.lines, 0, width, job.means[k])


@step
def _task(heap: Heap, cursor: ndarray, given: Any) -> None:
    job = Sweep(*given)
    tile = allocate_tile(heap, job.like, len(job.values), len(job.sources), len(job.targets))
    for number in claims(cursor):
        sweep_tile(job, tile, number * LANES)


@compiled
def _sweep_tiles(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    return together(launcher, threads, _task, arguments)


def like_for(dtype: torch.dtype, *axes: ndarray) -> ndarray:
    """An empty array in the precision of the terms, between the places of some axes."""
    span = max(each[-1] for each in axes) - min(each[0] for each in axes)
    return np.empty(0, NUMPY[dtype if span < LONGEST else torch.float64])


def sweep(
    logs: Tensor, values: Tensor, sources: Tensor, targets: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """See :mod:`.sweeps`."""
    shape = logs.shape[1], len(targets)
    sums, means = logs.new_empty(shape), logs.new_empty(len(values), *shape)
    given = arrays(logs, values, sources, targets, sums, means)
    job = *given, like_for(dtype, *given[2:4])
    share(_sweep_tiles, range(-(-shape[0] // LANES)), 4 * LANES * len(targets), job)
    return sums, means
