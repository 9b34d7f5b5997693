"""Read rows that have points of their own, project them, and sort. A lane is a row's slice.

If a row has too few slices to fill the lanes, several rows go together: their coordinates lie side
by side, as one row's, and the directions are repeated down a diagonal.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..jit.lanes import LANES, store
from ..jit.memory import Heap, blank, clear
from ..jit.steps import separate_step, step
from ..tiling.products import four_products
from ..tiling.reading import row_of
from ..tiling.rows import EMPTY, NEEDS_FALLBACK, SUCCESS, Chunk
from ..tiling.tiled import select
from . import shares
from .network import sort
from .shares import Scan


class Job(NamedTuple):
    """What all rows share."""

    directions: ndarray  # (tiles, group * d, LANES)
    group: int  # the rows that go together
    slices: int  # of one row
    quantiles: int
    most: int  # points to sort
    unit: float  # of the values


class Work(NamedTuple):
    """A group's selected points. Products take four rows at a time, so arrays have three spare."""

    places: ndarray  # (group, n): where each lies in its row
    counts: ndarray  # (group,)
    scales: ndarray  # (group,): the shares in a unit of weight
    points: ndarray  # (n, group * d)
    weights: ndarray  # (group, n), in shares
    owners: ndarray  # (LANES,): each lane's row in the group
    keys: ndarray  # (n, LANES): projections
    riders: ndarray  # (n, LANES): the number of each key's point
    spare: ndarray  # (WINDOW, LANES), float64
    scan: Scan


@step
def allocate(heap: Heap, chunk: Chunk, job: Job) -> tuple[Work, int]:
    """Room for one thread, and the end of the chunk's rows."""
    (points, weights, offsets, first), length = chunk, 0
    stop, group = first, job.group
    while stop + 1 < len(offsets) and offsets[stop + 1] - offsets[first] <= len(weights):
        length, stop = max(length, offsets[stop + 1] - offsets[stop]), stop + 1
    count, owners = min(length, job.most) + 3, blank(heap, np.intp, (LANES,))
    for lane in range(LANES):
        owners[lane] = min(lane // job.slices, group - 1)
    scan = shares.allocate_scan(heap, job.quantiles)
    work = Work(
        blank(heap, np.intp, (group, length + LANES)),
        blank(heap, np.intp, (group,)),
        blank(heap, np.float64, (group,)),
        blank(heap, points.dtype, (count, group * points.shape[1] + 3)),
        blank(heap, np.float64, (group, count)),
        owners,
        blank(heap, points.dtype, (count, LANES)),
        blank(heap, points.dtype, (count, LANES)),
        scan.spare[0],
        scan,
    )
    clear(work.points)
    return work, stop


@step
def is_finite(values: ndarray) -> bool:
    """Whether a contiguous array is, all over."""
    others = 0
    for value in values.flat:
        others += not abs(value) < np.inf
    return others == 0


@step
def _read_row(work: Work, r: int, points: ndarray, weights: ndarray, kinds: int, job: Job) -> int:
    """Copy in the group's row ``r``; return its outcome."""
    places, own, dim = work.places[r], work.weights[r], points.shape[1]
    count, mass, lightest = select(places, weights, kinds), 0.0, 0.0
    if count > job.most:
        return NEEDS_FALLBACK
    for i in range(count):
        own[i] = weights[places[i]]
        mass, lightest = mass + own[i], min(lightest, own[i])
    if lightest < 0 or not (mass == 0 or 1e-290 < mass < np.inf) or not is_finite(points):
        return NEEDS_FALLBACK
    if mass == 0:
        return EMPTY
    work.counts[r], work.scales[r] = count, job.quantiles / mass
    for i in range(count):
        own[i] *= job.quantiles / mass
        source, target = points[places[i]], work.points[i, r * dim :]
        for k in range(dim):
            target[k] = source[k]
    return SUCCESS


@separate_step
def read(work: Work, chunk: Chunk, first: int, outcomes: ndarray, kinds: int, job: Job) -> int:
    """Copy in a row for each outcome; return the longest count. Others get weightless points."""
    clear(work.counts)
    count, dim = 0, chunk[0].shape[1]
    for r in range(len(outcomes)):
        points, weights = row_of(chunk, first + r)
        outcomes[r] = _read_row(work, r, points, weights, kinds, job)
        count = max(count, work.counts[r])
    for r in range(job.group):
        for i in range(work.counts[r], count):
            work.weights[r, i] = 0
            for k in range(r * dim, (r + 1) * dim):
                work.points[i, k] = work.points[0, k] if work.counts[r] else 0
    return count


@step
def is_even(work: Work, rows: int, count: int) -> bool:
    """Whether all weights are the same, so that they need not follow their points."""
    differing = 0
    for r in range(rows):
        for i in range(count):
            differing += work.weights[r, i] != work.weights[0, 0]
    return differing == 0


@separate_step
def order(work: Work, count: int, directions: ndarray, ridden: bool) -> None:
    """Project on one tile of directions, and sort."""
    points = work.points[:, : len(directions)]
    for i in range(0, count, 4):
        for r, product in enumerate(four_products(points, i, directions)):
            store(work.keys, (i + r, 0), product)
    for i in range(count if ridden else 0):
        store(work.riders, (i, 0), i)
    sort(work.keys, work.riders, ridden, count)


@step
def weigh(work: Work, start: int, length: int, even: bool, lanes: int) -> None:
    """Put the weights of a window's sorted points in the spare rows."""
    for k in range(length):
        store(work.spare, (k, 0), work.weights[0, 0])
    for lane in range(0 if even else lanes):
        weights = work.weights[work.owners[lane]]
        for k in range(length):
            work.spare[k, lane] = weights[np.int32(work.riders[start + k, lane])]
