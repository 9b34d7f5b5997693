"""One row, from the points as they were given to its potential: what both passes begin with."""

from typing import Any, NamedTuple

from numpy import ndarray

from ...jit.lanes import LANES
from ...jit.memory import Heap, blank, runs
from ...jit.steps import separate_step, step
from ...standardising.compiled import Summary, standardise
from ...tiling.products import LONG_SCORE
from ...tiling.reading import longest, read_row
from ...tiling.rows import NEEDS_FALLBACK, SUCCESS, Chunk
from ...tiling.tiled import EVERY, Tiled, allocate_tiled, gather, scatter, select
from .ascent import Aim, anneal, count_stages, find_goal, take_reference
from .gibbs import Gibbs, allocate_gibbs, score
from .state import START, STATE_ROWS


class Job(NamedTuple):
    """What is asked of a kernel. It crosses into one as a plain tuple, which Numba types sooner."""

    points: ndarray  # (R, m, d): the references
    weights: ndarray  # (R, m)
    warm: ndarray  # (B, R, m, 1) in float64: potentials to start from; or no rows
    number: int  # of the reference to use; -1 if each row has its own
    epsilon: float
    tol: float
    max_iter: int
    most: int  # points with weight in a row
    widest: float  # the largest product of the two extents
    already: bool  # whether both sides are standardised


class Desk(NamedTuple):
    """One thread's memory."""

    target: Tiled
    reference: Tiled
    work: Gibbs
    state: ndarray  # (STATE_ROWS, width)


class Reference(NamedTuple):
    """The numbers of the reference that is on a desk."""

    summary: Summary
    lightest: float


@step
def allocate_desk(heap: Heap, job: Job, length: int, count: int) -> Desk:
    """For rows that store ``length`` points, of which ``count`` are tiled."""
    dtype, (_, size, dim) = job.points.dtype, job.points.shape
    target = allocate_tiled(heap, dtype, length, count, dim)
    work = allocate_gibbs(heap, target.points, target.weights, size, dim, dim > LONG_SCORE)
    state = blank(heap, dtype, (STATE_ROWS, runs(size, LANES) * LANES))
    return Desk(target, allocate_tiled(heap, dtype, size, size, dim), work, state)


@step
def desk_for(heap: Heap, job: Job, chunk: Chunk, cursor: ndarray) -> Desk:
    """For the rows that are left to claim."""
    length = longest(chunk, cursor)
    return allocate_desk(heap, job, length, min(length, job.most))


@separate_step
def read_reference(desk: Desk, job: Job, number: int) -> Reference:
    """Standardise a reference, and put it in place."""
    tiled, weights = desk.reference, job.weights[number]
    size = select(tiled.places, weights, EVERY)
    tiles = gather(tiled, job.points[number], weights, 0, size)
    summary = standardise(tiled, tiles, job.already)
    for t in range(tiles):
        scatter(tiled.points[t], tiled.places, t, size, desk.work.slopes)
    return Reference(summary, take_reference(desk.state, tiled, size))


@step
def solve_row(desk: Desk, job: Job, reference: Reference, chunk: Chunk, row: int) -> Any:
    """Return the outcome, the target's count and summary, the error and the iterations."""
    count, outcome = read_row(desk.target, chunk, row, job.most)
    tiles = runs(count, LANES) if outcome == SUCCESS else 0
    target = standardise(desk.target, tiles, job.already)
    fit = target.ordinary and not target.extent * reference.summary.extent > job.widest
    if not reference.summary.ordinary or (outcome == SUCCESS and not fit):
        outcome = NEEDS_FALLBACK
    if outcome != SUCCESS:
        return outcome, count, target, 0.0, 0

    stages, start = 0, desk.state[START]
    if len(job.warm):
        for j in range(job.warm.shape[2]):
            start[j] = job.warm[row, max(job.number, 0), j, 0]
    else:
        stages = count_stages(target, reference.summary, job.points.shape[2], job.epsilon)
    aim = Aim(job.epsilon, find_goal(desk.state, target, reference.lightest, job.tol), job.max_iter)
    score(desk.work, tiles)
    error, iterations = anneal(desk.work, tiles, desk.state, start, stages, aim, None)
    short = iterations >= job.max_iter or not error <= job.tol  # the block loop has other means
    return (
        NEEDS_FALLBACK if short and not job.already else SUCCESS,
        count,
        target,
        error,
        iterations,
    )
