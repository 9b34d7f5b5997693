"""One row, from the points as they were given to its potential: what both passes begin with."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ....measures.numerics import BITS
from ...entropic.cpu.ascent import Aim, anneal, count_stages, find_goal
from ...entropic.cpu.gibbs import score
from ...entropic.cpu.slack import LEVEL, LOG_WANTED, TOTAL, Slack
from ...entropic.cpu.solving import Desk, Job, Reference, read_reference
from ...entropic.cpu.state import START, WANTED, WEIGHT
from ...jit.lanes import LANES, full, if_positive, largest, load, maximum, store, total
from ...jit.memory import Heap, blank, runs
from ...jit.steps import step
from ...standardising.compiled import RANGE, Summary, measure, normalise
from ...tiling.reading import read_row
from ...tiling.rows import NEEDS_FALLBACK, SUCCESS, Chunk
from ...tiling.tiled import Tiled


class Frame(NamedTuple):
    """The reference that is on a desk, and one thread's other memory."""

    reference: Reference
    unit: float
    horizon: float  # the distance from the centre beyond which points are left out
    slack: Slack
    start: ndarray  # (width,)


@step
def frame_for(heap: Heap, desk: Desk, job: Job, lengths: tuple[float, float]) -> Frame:
    """Put the reference in place. The lengths are the reach, and the horizon beyond it."""
    (reach, beyond), reference = lengths, read_reference(desk, job, job.number)
    dtype, (tiles, _, _), width = job.points.dtype, desk.work.weights.shape, desk.state.shape[1]
    for j in range(0, width, LANES):
        radii = load(desk.reference.radii, (j // LANES, 0))
        store(
            desk.state, (START, j), if_positive(load(desk.state, (WEIGHT, j)), radii * radii / -2)
        )
    rows = blank(heap, dtype, (4, tiles, LANES))
    slack = Slack(reach**2, rows[0], rows[1], rows[2], rows[3], blank(heap, np.float64, (4,)))
    extent = reference.summary.extent
    unit = reference.summary.scale if extent > 0 else 1.0
    return Frame(reference, unit, extent + beyond, slack, blank(heap, dtype, (width,)))


@step
def put_in_frame(tiled: Tiled, tiles: int, desk: Desk, frame: Frame) -> float:
    """Move points, and put those out of reach at the centre. Returns NaN if one is not finite."""
    for k in range(tiled.centre.shape[1]):
        tiled.centre[0, k] = desk.reference.centre[0, k]
        tiled.centre[1, k] = desk.reference.centre[1, k]
    mean = measure(tiled, tiles, 1 / frame.unit, True)
    for t in range(tiles):
        room = frame.horizon - load(tiled.radii, (t, 0))
        for k in range(tiled.centre.shape[1] if largest(0.0 - room) >= 0 else 0):
            store(tiled.points, (t, k, 0), if_positive(room, load(tiled.points, (t, k, 0))))
    return mean * 0


@step
def _take_target(desk: Desk, frame: Frame, tiles: int) -> Summary:
    tiled, slack, mass = desk.target, frame.slack, normalise(desk.target, tiles)
    variance, kept = put_in_frame(tiled, tiles, desk, frame), 0.0
    extent = full(tiled.radii, 0.0)
    for t in range(tiles):
        radii = load(tiled.radii, (t, 0))
        weights = if_positive(frame.horizon - radii, load(tiled.weights, (t, 0, 0)))
        radii = if_positive(weights, radii)
        store(slack.weights, (t, 0), weights)
        store(slack.halves, (t, 0), radii * radii / 2)
        variance, kept = variance + total(radii * weights * radii), kept + total(weights)
        extent = maximum(extent, radii)
    ordinary = 1 / RANGE < mass < RANGE and kept > 1e-9 and variance < RANGE
    return Summary(mass, frame.unit, variance, np.float64(largest(extent)), ordinary)


@step
def solve_row(desk: Desk, job: Job, frame: Frame, chunk: Chunk, row: int) -> Any:
    """Return the outcome, the target's count and summary, the error and the iterations."""
    count, outcome = read_row(desk.target, chunk, row, job.most)
    tiles, reference = runs(count, LANES) if outcome == SUCCESS else 0, frame.reference.summary
    target = _take_target(desk, frame, tiles)
    fit = target.ordinary and max(target.extent, reference.extent) * reference.extent <= job.widest
    if not reference.ordinary or (outcome == SUCCESS and not fit):
        outcome = NEEDS_FALLBACK
    if outcome != SUCCESS:
        return outcome, count, target, 0.0, 0

    warm, size = len(job.warm) > 0, job.points.shape[1]
    for j in range(len(frame.start)):
        given = job.warm[row, job.number, j, 0] if warm and j < size else 0.0
        frame.start[j] = desk.state[START, j] + given
    stages = 0 if warm else count_stages(target, reference, job.points.shape[2], job.epsilon)
    goal = find_goal(desk.state, target, frame.reference.lightest, job.tol)
    score(desk.work, tiles)
    aim = Aim(job.epsilon, goal, job.max_iter)
    error, iterations = anneal(desk.work, tiles, desk.state, frame.start, stages, aim, frame.slack)
    return SUCCESS if error <= job.tol else NEEDS_FALLBACK, count, target, error, iterations


@step
def log_total(slack: Slack) -> float:
    """``log A``."""
    return slack.numbers[LEVEL] / BITS + np.log(slack.numbers[TOTAL])


@step
def plan_mass(slack: Slack, epsilon: float) -> float:
    """As :func:`..problem.plan_mass`."""
    logs = slack.rho * slack.numbers[LOG_WANTED] + (slack.rho + epsilon) * log_total(slack)
    return np.exp(logs / (2 * slack.rho + epsilon))


@step
def matched(state: ndarray, j: int, mass: float) -> Any:
    """``r`` on some lanes."""
    weights = load(state, (WEIGHT, j))
    return if_positive(weights, load(state, (WANTED, j)) / weights * mass)
