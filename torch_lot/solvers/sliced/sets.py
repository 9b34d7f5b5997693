"""The values and the gradients of rows that have points of their own."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..jit.cache import compiled
from ..jit.lanes import LANES, load, store
from ..jit.memory import Heap, blank, clear
from ..jit.steps import separate_step, step
from ..jit.team import claims, together
from ..tiling.products import four_products
from ..tiling.rows import NEEDS_FALLBACK, SUCCESS, Chunk
from ..tiling.tiled import EVERY, WEIGHTY
from . import shares
from .shares import WINDOW
from .sorting import Job, Work, allocate, is_even, is_finite, order, read, weigh


@separate_step
def _means(work: Work, count: int, even: bool, unit: float, out: ndarray) -> None:
    scan = work.scan
    level, area = shares.begin(scan)
    for start in range(0, count, WINDOW):
        length = min(count - start, WINDOW)
        weigh(work, start, length, even, len(out))
        for k in range(length):
            weight, x = load(work.spare, (k, 0)), load(work.keys, (start + k, 0))
            level, area = shares.advance(scan, k, level, area, weight, x)
        shares.close(scan, length, level)
        shares.emit(scan, work.keys[start:], unit, out)
    shares.finish(scan, area, unit, out)


@step
def _solve_task(
    heap: Heap, cursor: ndarray, chunk: Chunk, outcomes: ndarray, job: Job, out: ndarray
) -> None:
    work, end = allocate(heap, chunk, job)
    for first in claims(cursor):
        if (first - chunk[3]) % job.group:
            continue
        stop = min(first + job.group, end)
        count = read(work, chunk, first, outcomes[first:stop], WEIGHTY, job)
        even, own = is_even(work, stop - first, count), out[first * job.slices : stop * job.slices]
        for t in range(len(job.directions) if count else 0):
            order(work, count, job.directions[t], not even)
            _means(work, count, even, job.unit, own[t * LANES : (t + 1) * LANES])
        for r in range(stop - first):  # a projection may overflow
            values = own[r * job.slices : (r + 1) * job.slices]
            if outcomes[first + r] == SUCCESS and not is_finite(values):
                outcomes[first + r] = NEEDS_FALLBACK


@compiled
def solve_rows(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """Takes a chunk, the outcomes, a job, and the values ``(rows * slices, quantiles)``."""
    return together(launcher, threads, _solve_task, arguments)


class Sums(NamedTuple):
    """The gradients of a group's selected points."""

    pulls: ndarray  # (n, LANES): of their projections on one tile of directions
    gains: ndarray  # (group, n): of their weights, in shares
    points: ndarray  # (n, group * d), filled up to whole lanes


@separate_step
def _pulls(work: Work, count: int, even: bool, slopes: ndarray, unit: float, sums: Sums) -> None:
    """Carry one tile's slopes back to the projections, and add to the gains if there are any."""
    scan, spare = work.scan, work.spare
    level, _ = shares.begin(scan)
    state = shares.begin_back(scan, slopes, unit, load(work.keys, (0, 0)))
    for start in range(0, count, WINDOW):
        length = min(count - start, WINDOW)
        weigh(work, start, length, even, len(slopes))
        for k in range(length):
            level = shares.rise(scan, k, level, load(spare, (k, 0)))
        shares.close(scan, length, level)
        shares.mark(scan, slopes, unit)
        for k in range(length):
            pull, state = shares.carry_back(scan, k, state, load(work.keys, (start + k, 0)))
            store(work.keys, (start + k, 0), pull)
            store(spare, (k, 0), state[1])
        for lane in range(len(slopes) if sums.gains.size else 0):
            gains = sums.gains[work.owners[lane]]
            for k in range(length):
                gains[np.int32(work.riders[start + k, lane])] += spare[k, lane]
    for k in range(count):
        for lane in range(len(slopes)):
            sums.pulls[np.int32(work.riders[k, lane]), lane] = work.keys[k, lane]


@separate_step
def _add_to_points(sums: Sums, count: int, directions: ndarray) -> None:
    """The pulls times directions ``(lanes in use, group * d)``."""
    pulls = sums.pulls[:, : len(directions)]
    for i in range(0, count, 4):
        for k in range(0, directions.shape[1], LANES):
            for r, product in enumerate(four_products(pulls, i, directions, k)):
                store(sums.points, (i + r, k), load(sums.points, (i + r, k)) + product)


@separate_step
def _turn_directions(work: Work, sums: Sums, count: int, out: ndarray) -> None:
    """The pulls times their own row's points, as ``(lanes in use, d)``."""
    columns, dim = work.points[:count].T, out.shape[1]
    width = (work.owners[len(out) - 1] + 1) * dim
    for start in range(0, width, WINDOW):
        stop = min(start + WINDOW, width)
        for k in range(start, stop, 4):
            for r, product in enumerate(four_products(columns, k, sums.pulls)):
                store(work.spare, (k + r - start, 0), product)
        for lane in range(len(out)):
            first = work.owners[lane] * dim
            for k in range(max(first, start), min(first + dim, stop)):
                out[lane, k - first] = work.spare[k - start, lane]


@step
def _write(work: Work, sums: Sums, r: int, points: ndarray, weights: ndarray) -> None:
    """Put the sums in the gradients of the group's row ``r``. Those not wanted are empty."""
    count, places, dim, mean, mass = work.counts[r], work.places[r], points.shape[1], 0.0, 0.0
    for i in range(count if len(weights) else 0):
        mean, mass = mean + work.weights[r, i] * sums.gains[r, i], mass + work.weights[r, i]
    for i in range(count if len(weights) else 0):
        weights[places[i]] = (sums.gains[r, i] - mean / mass) * work.scales[r]
    for i in range(count if len(points) else 0):
        source, target = sums.points[i, r * dim :], points[places[i]]
        for k in range(dim):
            target[k] = source[k]


@step
def _pull_back_task(
    heap: Heap, cursor: ndarray, chunk: Chunk, outcomes: ndarray, job: Job, given: Any, out: Any
) -> None:
    (lengthwise, slopes), (points, weights, turns) = given, out
    (work, end), dtype, offsets = allocate(heap, chunk, job), slopes.dtype, chunk[2]
    sums = Sums(
        blank(heap, dtype, work.keys.shape),
        blank(heap, np.float64, (job.group, len(work.keys) if len(weights) else 0)),
        blank(heap, dtype, (len(work.keys) if len(points) else 0, lengthwise.shape[1])),
    )
    clear(sums.pulls)
    for first in claims(cursor):
        if (first - chunk[3]) % job.group:
            continue
        stop, kinds = min(first + job.group, end), EVERY if len(weights) else WEIGHTY
        count = read(work, chunk, first, outcomes[first:stop], kinds, job)
        even = is_even(work, stop - first, count)
        clear(sums.points[: count + 3])
        for r in range(job.group):
            clear(sums.gains[r, :count])
        for t in range(len(job.directions) if count else 0):
            low = first * job.slices + t * LANES
            high = min(low + LANES, stop * job.slices)
            order(work, count, job.directions[t], True)
            _pulls(work, count, even, slopes[low:high], job.unit, sums)
            if len(points):
                _add_to_points(sums, count, lengthwise[t * LANES : t * LANES + high - low])
            if len(turns):
                _turn_directions(work, sums, count, turns[low:high])
        for row in range(first, stop):
            low, high = offsets[row], offsets[row + 1]
            _write(work, sums, row - first, points[low:high], weights[low:high])


@compiled
def pull_back_rows(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """Takes a chunk, the outcomes, a job, the directions as rows and the slopes, and three zeros.

    Those are for the gradients of the points, the weights and each row's directions.
    """
    return together(launcher, threads, _pull_back_task, arguments)
