"""The compiled form of :mod:`..adjoint`, which explains it. Rows in doubt are left to that."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ....measures.numerics import BITS
from ...entropic.cpu.adjoint import (
    IMBALANCE,
    MULTIPLIER,
    OFFSET,
    Arcs,
    allocate_arcs,
    balance,
    by_points,
    by_weights,
    centre,
    take_slope,
    turn,
    weigh_excess,
)
from ...entropic.cpu.ascent import set_logits
from ...entropic.cpu.backward import Margins, Pull, allocate_margins, rounding_doubt, sum_system
from ...entropic.cpu.gibbs import build, received
from ...entropic.cpu.slack import GIVE, TOTAL, log_tilt
from ...entropic.cpu.solving import Desk, Job, desk_for
from ...entropic.cpu.state import WANTED, WEIGHT
from ...jit.cache import compiled
from ...jit.elementary import exp2, log
from ...jit.lanes import LANES, full, if_above, if_positive, load, maximum, store, total
from ...jit.memory import Heap, blank, clear, runs
from ...jit.steps import step
from ...jit.team import claims, together
from ...standardising.compiled import find_lean, pull_back_points
from ...tiling.products import add_sums
from ...tiling.reading import row_of
from ...tiling.rows import NEEDS_FALLBACK, SUCCESS, Chunk
from ...tiling.tiled import EVERY, gather, scatter, select
from ..problem import STEEPEST
from .solving import Frame, frame_for, log_total, plan_mass, put_in_frame, solve_row


class Bench(NamedTuple):
    """All of one thread's memory."""

    desk: Desk
    frame: Frame
    arcs: Arcs
    margins: Margins
    kept: ndarray  # (tiles, LANES): the part of each target point's value that its arcs keep
    gains: ndarray  # (width,): e_j, and then e_j + l_j
    probe: ndarray  # (width,)


@step
def _balance_row(bench: Bench, tiles: int, slope: ndarray, slack: float, gauge: Any) -> Any:
    """Find the multipliers, less their mean; return that, their doubt, and ``sum_j c_j H_j``."""
    desk, frame, arcs, _, _, gains, probe = bench
    size, dim = len(slope), slope.shape[1] - 1
    weights, wanted, vectors = desk.state[WEIGHT], desk.state[WANTED], arcs.vectors
    take_slope(arcs, slope, weights)
    sum_system(desk.work, arcs, tiles, size)
    mean, growth, kappa = 0.0, 0.0, np.sqrt(2 * frame.slack.rho)
    for j in range(size):
        ratio = wanted[j] / weights[j] if weights[j] > 0 else 0.0
        gain = vectors[OFFSET, j] + (slope[j, dim] * kappa / weights[j] if ratio else 0.0)
        for k in range(dim):
            gain -= arcs.slopes[j, k] * desk.work.slopes[j, k]
        gains[j], probe[j] = gain, gauge[1][j] * ratio
        vectors[IMBALANCE, j] -= slack * (1 + slack) * wanted[j] * gain
        mean, growth = mean + wanted[j] * gain, growth + slope[j, dim] * kappa * ratio
    doubt = balance(arcs.links, vectors, wanted, size, (gauge[0], probe), slack)
    mean *= -(1 + slack) / (2 + slack)
    for j in range(size):
        gains[j] += vectors[MULTIPLIER, j] + mean
    return mean, doubt, growth


@step
def _keep_values(bench: Bench, tiles: int, mean: float, log_mass: float) -> float:
    """Make the excess whole; return the sum of what is kept, times the log of each point's tilt."""
    work, arcs, slack, logs = bench.desk.work, bench.arcs, bench.frame.slack, 0.0
    centre(work, arcs, tiles, arcs.vectors[MULTIPLIER])
    for t in range(tiles):
        kept = (by_weights(work, arcs, t) - mean) * slack.numbers[GIVE]
        store(bench.kept, (t, 0), kept)
        for j in range(len(arcs.slopes)):
            excess = load(arcs.excess, (t, j, 0)) + load(work.kernel, (t, j, 0)) * kept
            store(arcs.excess, (t, j, 0), excess)
        weights = load(work.weights, (t, 0, 0))
        tilts = log(weights / load(slack.weights, (t, 0))) + log_mass
        logs += total(if_positive(weights, weights * kept * tilts))
    return logs


@step
def _write_reference(bench: Bench, tiles: int, stretch: float, mass: float, out: ndarray) -> None:
    desk, arcs, (rows, dim) = bench.desk, bench.arcs, bench.arcs.slopes.shape
    clear(arcs.by_reference)
    add_sums(arcs.by_reference, arcs.excess, rows, desk.work.points, dim, tiles)
    for j in range(len(out)):
        wanted, pull = desk.state[WANTED, j], bench.gains[j] / bench.frame.slack.rho
        for k in range(dim):
            own = wanted * (pull * desk.work.slopes[j, k] + arcs.slopes[j, k])
            arcs.by_reference[j // LANES, k, j % LANES] -= own
    for t in range(len(arcs.by_reference)):
        pull_back_points(
            desk.reference, t, bench.margins.lean[1], stretch, mass, arcs.by_reference[t]
        )
        scatter(arcs.by_reference[t], desk.reference.places, t, len(out), out)


@step
def _write_points(bench: Bench, count: int, epsilon: float, mass: float, out: ndarray) -> None:
    work, tiled = bench.desk.work, bench.desk.target
    if count < len(out):
        clear(out)
    for t in range(runs(count, LANES)):
        by_points(work, bench.arcs, t, tiled.spare)
        pull = load(bench.kept, (t, 0)) * load(work.weights, (t, 0, 0)) / epsilon
        for k in range(out.shape[1]):
            own = load(tiled.spare, (k, 0)) - load(tiled.points, (t, k, 0)) * pull
            store(tiled.spare, (k, 0), own * mass)
        scatter(tiled.spare, tiled.places, t, count, out)


@step
def _write_weights(
    bench: Bench, given: Any, epsilon: float, offset: float, factors: Any, out: ndarray
) -> None:
    """Weightless points have tilts too, so all points' kernel is built again, a panel at a time."""
    desk, frame, (points, weights), (mass, factor) = bench.desk, bench.frame, given, factors
    tiled, work, slack = bench.margins.weightless, bench.margins.their_work, bench.frame.slack
    count, level, mean = select(tiled.places, weights, EVERY), log_total(slack) * BITS, 0.0
    set_logits(desk.work, desk.state, epsilon)
    for start in range(0, count, len(tiled.weights) * LANES):
        stop = min(start + len(tiled.weights) * LANES, count)
        tiles = gather(tiled, points, weights, start, stop)
        put_in_frame(tiled, tiles, desk, frame)
        build(work, tiles, 1 / epsilon)
        for t in range(tiles):
            radii = load(tiled.radii, (t, 0))
            top = load(work.factors, (t, 0, 0)) + log(received(work, t)) * BITS
            lacking = level - log_tilt(slack.rho, epsilon, top, radii * radii / 2)
            own, bounded = load(tiled.weights, (t, 0, 0)), maximum(lacking, -np.log2(STEEPEST))
            tilts = exp2(0.0 - if_above(own, full(out, 0.0), lacking, bounded))
            values = (by_weights(work, bench.arcs, t) - offset) * tilts
            values = if_positive(frame.horizon - radii, values)
            mean += total(values * own) / mass
            store(tiled.spare, (0, 0), values)
            for lane in range(min(stop - start - t * LANES, LANES)):
                out[start + t * LANES + lane] = tiled.spare[0, lane]
    for i in range(count):
        out[i] = (out[i] - mean) * (factor / mass)


@step
def _pull_row(bench: Bench, job: Job, chunk: Chunk, row: int, pull: Pull) -> int:
    """Return the outcome."""
    desk, frame, arcs, epsilon = bench.desk, bench.frame, bench.arcs, job.epsilon
    outcome, count, target, _, _ = solve_row(desk, job, frame, chunk, row)
    if outcome != SUCCESS:
        return outcome
    slope, tiles, slack = pull.slope[row, job.number], runs(count, LANES), epsilon / frame.slack.rho
    for t in range(tiles):
        tilted = load(desk.work.weights, (t, 0, 0)) / frame.slack.numbers[TOTAL]
        store(desk.work.weights, (t, 0, 0), tilted)
    mass = plan_mass(frame.slack, epsilon)
    mean, doubt, growth = _balance_row(bench, tiles, slope, slack, pull.gauge)
    if max(doubt, rounding_doubt(desk, arcs, slope, epsilon, np.inf)) > pull.trust:
        return NEEDS_FALLBACK
    rows = _keep_values(bench, tiles, mean, np.log(mass)) / slack
    warmth, columns = weigh_excess(desk.work, arcs, tiles, 1 / epsilon) - slack * rows, 0.0
    for j in range(len(slope) if len(pull.blur) or len(pull.reference_points) else 0):
        wanted, weight = np.float64(desk.state[WANTED, j]), desk.state[WEIGHT, j]
        if wanted > 0:
            warmth += slack * wanted * bench.gains[j] * np.log(weight)
            columns += wanted * bench.gains[j] * np.log(wanted / weight * mass)
    if len(pull.blur):
        pull.blur[row, job.number] = warmth * mass * frame.unit * 2 / np.sqrt(epsilon)
    if len(pull.reference_points):
        stretch = 2 * (warmth - rows - columns) + growth
        _write_reference(bench, tiles, stretch, mass, pull.reference_points[row, job.number])
    start, stop = chunk[2][row], chunk[2][row + 1]
    if len(pull.points):
        _write_points(bench, count, epsilon, mass, pull.points[start:stop])
    if len(pull.weights):
        factors = target.mass, mass * frame.unit
        _write_weights(bench, row_of(chunk, row), epsilon, mean, factors, pull.weights[start:stop])
    return SUCCESS


@step
def _task(
    heap: Heap, cursor: ndarray, chunk: Chunk, outcomes: ndarray, asked: Any, lengths: Any, out: Any
) -> None:
    job, pull = Job(*asked), Pull(*out)
    desk = desk_for(heap, job, chunk, cursor)
    frame, arcs = frame_for(heap, desk, job, lengths), allocate_arcs(heap, desk.work)
    kept = blank(heap, job.points.dtype, desk.target.radii.shape)
    vectors = blank(heap, job.points.dtype, (2, desk.state.shape[1]))
    bench = Bench(desk, frame, arcs, allocate_margins(heap, desk), kept, vectors[0], vectors[1])
    turn(desk.work.slopes, arcs.turned[1])
    find_lean(desk.reference, len(desk.work.sums), bench.margins.lean[1])
    for row in claims(cursor):
        outcomes[row] = _pull_row(bench, job, chunk, row, pull)


@compiled
def pull_back_rows(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """As :func:`torch_lot.solvers.entropic.cpu.backward.pull_back_rows`, with the lengths."""
    return together(launcher, threads, _task, arguments)
