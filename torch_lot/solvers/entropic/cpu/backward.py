"""The compiled backward pass: from a row as it is stored to its gradients, on one thread.

It does what :mod:`..gradients` does quickly, and leaves the rows that it doubts to that.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ....kernels.constants import TINY
from ...jit.cache import compiled
from ...jit.lanes import LANES, full, largest, load, maximum, store, total
from ...jit.memory import Heap, blank, clear, runs
from ...jit.steps import step, summing_step
from ...jit.team import claims, together
from ...standardising.compiled import (
    Summary,
    find_lean,
    may_have_outliers,
    measure,
    pull_back_points,
    widening,
)
from ...tiling.products import add_sums
from ...tiling.reading import row_of
from ...tiling.rows import NEEDS_FALLBACK, SUCCESS, Chunk
from ...tiling.tiled import WEIGHTLESS, Tiled, allocate_tiled, gather, scatter, select
from .adjoint import (
    MARGINAL,
    MULTIPLIER,
    OFFSET,
    Arcs,
    Gauge,
    add_system,
    add_totals_of,
    allocate_arcs,
    balance,
    by_points,
    by_weights,
    centre,
    take_slope,
    turn,
    value_arcs,
    weigh_excess,
)
from .ascent import set_logits
from .gibbs import PANEL, Gibbs, build
from .solving import Desk, Job, Reference, desk_for, read_reference, solve_row
from .state import WEIGHT


class Pull(NamedTuple):
    """What the backward pass is given, and fills in. A gradient that is not wanted has no rows."""

    slope: ndarray  # (B, R, m, d)
    gauge: Gauge
    trust: float  # the doubt up to which a row stands
    points: ndarray  # (stored, d)
    weights: ndarray  # (stored,)
    reference_points: ndarray  # (B, R, m, d)
    blur: ndarray  # (B, R)


class Margins(NamedTuple):
    """The rest of one thread's memory."""

    lean: ndarray  # (2, d): the target's, and the reference's
    weightless: Tiled  # a panel of the points that the solve left out
    their_work: Gibbs


@step
def allocate_margins(heap: Heap, desk: Desk) -> Margins:
    """Its kernel takes the place of the desk's."""
    work, dim = desk.work, desk.work.slopes.shape[1]
    length, count = len(desk.target.places), min(PANEL, len(work.kernel)) * LANES
    tiled = allocate_tiled(heap, work.slopes.dtype, length, count, dim)
    shared = work.kernel, work.logits, work.scaling, work.factors, work.running, work.sums
    own = Gibbs(tiled.points, tiled.weights, work.slopes, work.scores[:0], *shared)
    return Margins(blank(heap, work.slopes.dtype, (2, dim)), tiled, own)


@summing_step
def _squares(values: ndarray) -> float:
    squares = 0.0
    for i in range(values.shape[0]):
        for k in range(values.shape[1]):
            squares += np.float64(values[i, k]) * values[i, k]
    return squares


@step
def sum_system(work: Gibbs, arcs: Arcs, tiles: int, size: int) -> None:
    """Leave the shares in the kernel, the centred excess beside them, and the system to balance."""
    vectors = arcs.vectors
    clear(vectors)
    clear(arcs.links)
    value_arcs(work, arcs, tiles)
    add_totals_of(work.kernel, work, arcs, tiles, vectors[MARGINAL])
    add_totals_of(arcs.excess, work, arcs, tiles, vectors[OFFSET])
    for j in range(size):  # <G_j, T_j>, without the maps
        vectors[OFFSET, j] /= vectors[MARGINAL, j] + TINY
    add_system(work, arcs, tiles)


@step
def rounding_doubt(desk: Desk, arcs: Arcs, slope: ndarray, epsilon: float, found: float) -> float:
    """As :func:`..adjoint.rounding_doubt`, from the squared size of the result."""
    given, sizes = np.sqrt(_squares(slope)), 0.0
    for j in range(len(slope)):
        size = np.float64(arcs.vectors[MULTIPLIER, j]) * desk.state[WEIGHT, j]
        sizes += size * size
    ratio = (np.sqrt(sizes) + given) / min(given, np.sqrt(found))
    return max(ratio, np.sqrt(slope.shape[1])) * np.finfo(slope.dtype).eps / epsilon


@step
def _write_reference(
    desk: Desk, arcs: Arcs, tiles: int, lean: ndarray, warmth: float, factor: float, out: ndarray
) -> float:
    """Return the squared size of the gradient by the standard points."""
    (rows, dim), found = arcs.slopes.shape, 0.0
    clear(arcs.by_reference)
    add_sums(arcs.by_reference, arcs.excess, rows, desk.work.points, dim, tiles)
    for t in range(len(arcs.by_reference)):
        found += _squares(arcs.by_reference[t])
        pull_back_points(desk.reference, t, lean, warmth, factor, arcs.by_reference[t])
        scatter(arcs.by_reference[t], desk.reference.places, t, len(out), out)
    return found


@step
def _write_points(
    desk: Desk, arcs: Arcs, count: int, lean: ndarray, warmth: float, out: ndarray
) -> None:
    if count < len(out):
        clear(out)
    for t in range(runs(count, LANES)):
        by_points(desk.work, arcs, t, desk.target.spare)
        pull_back_points(desk.target, t, lean, warmth, 1.0, desk.target.spare)
        scatter(desk.target.spare, desk.target.places, t, count, out)


@step
def _write_values(
    tiled: Tiled,
    work: Gibbs,
    arcs: Arcs,
    start: int,
    stop: int,
    lean: ndarray,
    warmth: float,
    out: ndarray,
) -> float:
    """Write what weight at each of some selected points is worth; return the mean of that."""
    mean = 0.0
    for t in range(runs(stop - start, LANES)):
        values = by_weights(work, arcs, t) + widening(tiled, t, lean) * warmth
        mean += total(values * load(tiled.weights, (t, 0, 0)))
        store(tiled.spare, (0, 0), values)
        for lane in range(min(stop - start - t * LANES, LANES)):
            out[tiled.places[start + t * LANES + lane]] = tiled.spare[0, lane]
    return mean


@step
def _write_weights(
    desk: Desk,
    arcs: Arcs,
    margins: Margins,
    given: tuple[ndarray, ndarray],
    target: Summary,
    epsilon: float,
    warmth: float,
    out: ndarray,
) -> bool:
    """Return whether they stand: a weightless point that would be an outlier has other rules."""
    (points, weights), others, lean = given, margins.weightless, margins.lean[0]
    rest = select(others.places, weights, WEIGHTLESS)
    count, furthest = len(weights) - rest, full(out, target.extent)
    mean = _write_values(desk.target, desk.work, arcs, 0, count, lean, warmth, out)
    for k in range(len(lean)):
        others.centre[0, k], others.centre[1, k] = (
            desk.target.centre[0, k],
            desk.target.centre[1, k],
        )
    set_logits(desk.work, desk.state, epsilon)
    for start in range(0, rest, len(others.weights) * LANES):
        stop = min(start + len(others.weights) * LANES, rest)
        tiles = gather(others, points, weights, start, stop)
        measure(others, tiles, 1 / target.scale, True)
        build(margins.their_work, tiles, 1 / epsilon)
        _write_values(others, margins.their_work, arcs, start, stop, lean, warmth, out)
        for t in range(tiles):
            furthest = maximum(furthest, load(others.radii, (t, 0)))
    for i in range(len(out)):
        out[i] = (out[i] - mean) * (target.scale / target.mass)
    return not may_have_outliers(desk.target, runs(count, LANES), np.float64(largest(furthest)))


@step
def _pull_row(
    desk: Desk,
    arcs: Arcs,
    margins: Margins,
    job: Job,
    reference: Reference,
    chunk: Chunk,
    row: int,
    pull: Pull,
) -> int:
    """Return the outcome."""
    outcome, count, target, _, _ = solve_row(desk, job, reference, chunk, row)
    if outcome != SUCCESS:
        return outcome
    slope, tiles, lean = pull.slope[row, job.number], runs(count, LANES), margins.lean
    take_slope(arcs, slope, desk.state[WEIGHT])
    sum_system(desk.work, arcs, tiles, len(slope))
    doubt = balance(arcs.links, arcs.vectors, desk.state[WEIGHT], len(slope), pull.gauge, 0.0)
    centre(desk.work, arcs, tiles, arcs.vectors[MULTIPLIER])
    warmth, found = weigh_excess(desk.work, arcs, tiles, 1 / job.epsilon), np.inf
    if len(pull.reference_points):
        # Points that all coincide have an endless slope, so they are given one of ordinary size.
        factor = target.scale / (reference.summary.scale if reference.summary.extent > 0 else 1.0)
        out = pull.reference_points[row, job.number]
        found = _write_reference(desk, arcs, tiles, lean[1], warmth, factor, out)
    # On one point, all that could be rounded is exactly zero.
    rounded = (
        target.extent > 0 and rounding_doubt(desk, arcs, slope, job.epsilon, found) > pull.trust
    )
    if rounded or doubt > pull.trust:
        return NEEDS_FALLBACK
    if len(pull.blur):
        pull.blur[row, job.number] = warmth * target.scale * 2 / np.sqrt(job.epsilon)
    start, stop = chunk[2][row], chunk[2][row + 1]
    if len(pull.points) or len(pull.weights):
        find_lean(desk.target, tiles, lean[0])
    if len(pull.points):
        _write_points(desk, arcs, count, lean[0], warmth, pull.points[start:stop])
    if len(pull.weights):
        given, out = row_of(chunk, row), pull.weights[start:stop]
        if not _write_weights(desk, arcs, margins, given, target, job.epsilon, warmth, out):
            return NEEDS_FALLBACK
    return SUCCESS


@step
def _task(
    heap: Heap, cursor: ndarray, chunk: Chunk, outcomes: ndarray, asked: Any, given: Any
) -> None:
    job, pull = Job(*asked), Pull(*given)
    desk = desk_for(heap, job, chunk, cursor)
    arcs, margins = allocate_arcs(heap, desk.work), allocate_margins(heap, desk)
    reference = read_reference(desk, job, job.number)
    turn(desk.work.slopes, arcs.turned[1])
    find_lean(desk.reference, len(desk.work.sums), margins.lean[1])
    for row in claims(cursor):
        outcomes[row] = _pull_row(desk, arcs, margins, job, reference, chunk, row, pull)


@compiled
def pull_back_rows(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """For :func:`~torch_lot.solvers.tiling.rows.over_rows`, with a job and a pull."""
    return together(launcher, threads, _task, arguments)
