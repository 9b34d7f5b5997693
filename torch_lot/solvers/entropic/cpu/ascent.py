"""Whole entropic solves, each on one thread so that its kernel stays in cache.

This is the compiled form of :mod:`torch_lot.solvers.entropic.ascent`, which explains the method.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ....kernels.constants import (
    ABSORPTION_THRESHOLD,
    CURVATURE_DAMPING,
    EPSILON_DECAY_FACTOR,
    INITIAL_EPSILON_FACTOR,
    LINEAR_POTENTIAL_RADIUS,
    LOW_DIMENSION_LIMIT,
    MAP_ERROR_FACTOR,
    NEGLIGIBLE_WEIGHT_FACTOR,
    STAGE_TOLERANCE,
    TINY,
    TOLERANCE_FLOOR_FACTOR,
)
from ....measures.numerics import BITS
from ...jit.elementary import exp2, sqrt
from ...jit.lanes import LANES, full, if_positive, largest, load, magnitude, maximum, store, total
from ...jit.memory import clear
from ...jit.steps import step
from ...standardising.compiled import Summary
from ...tiling.tiled import Tiled
from .climbing import bend, climb
from .gibbs import Gibbs, build, raise_to_fourth, sweep
from .slack import Slack, firmness, take_tops, tilt_reference
from .state import (
    CHANGE,
    LOG_WEIGHT,
    METRIC,
    POTENTIAL,
    RESIDUAL,
    SHIFT,
    START,
    STEP,
    TRIAL,
    WANTED,
    WEIGHT,
)

# Times ABSORPTION_THRESHOLD: the largest log scaling at which products are not denormal.
ONE_SIDED = 1.4


class Terrain(NamedTuple):
    """What :func:`~.climbing.climb` is given, to solve at one epsilon."""

    work: Gibbs
    tiles: int
    state: ndarray
    epsilon: float
    slack: Slack | None


class Aim(NamedTuple):
    """The numbers of a :class:`~torch_lot.solvers.entropic.problem.Problem`."""

    epsilon: float
    tol: float
    max_iter: int


@step
def set_logits(work: Gibbs, state: ndarray, epsilon: float) -> None:
    """Take the logits from the potential, and start the scalings again from 1."""
    for j in range(0, state.shape[1], LANES):
        logits = load(state, (POTENTIAL, j)) / epsilon + load(state, (LOG_WEIGHT, j))
        store(work.logits, j, logits * BITS)
        store(work.scaling, j, 1.0)


@step
def _absorb(state: ndarray, epsilon: float) -> None:
    """Move the log scalings into the potential."""
    for j in range(0, state.shape[1], LANES):
        moved = load(state, (POTENTIAL, j)) + load(state, (SHIFT, j)) * epsilon
        store(state, (POTENTIAL, j), moved)
        store(state, (SHIFT, j), 0.0)


@step
def _measure(terrain: Terrain, drift: float, count: int) -> tuple[float, float, float]:
    work, tiles, state, epsilon, slack = terrain
    if drift > ABSORPTION_THRESHOLD:
        _absorb(state, epsilon)
        set_logits(work, state, epsilon)
        build(work, tiles, 1 / epsilon)
        take_tops(slack, work.factors, tiles, epsilon, False)
    sweep(work, tiles, count % 2 == 0, slack)
    tilt_reference(slack, state, work.weights, tiles, work.sums, epsilon)
    error = chi_squared = slope = full(state, 0.0)
    for j in range(0, state.shape[1], LANES):
        weights = load(state, (WANTED, j))
        marginal = load(work.sums, (j // LANES, 0, 0)) * load(work.scaling, j)
        residual, metric = weights - marginal, 2.0 / (weights + marginal + TINY)
        store(state, (TRIAL, j), residual)
        store(state, (METRIC, j), metric)
        error += magnitude(residual)
        chi_squared += residual * metric * residual
        slope += residual * load(state, (STEP, j))
    return total(error), total(chi_squared), total(slope)


@step
def _turn(terrain: Terrain, slope: float, first: bool) -> tuple[float, float]:
    state, plain = terrain.state, firmness(terrain.slack, terrain.epsilon)
    along = across = mixed = full(state, 0.0)
    for j in range(0, state.shape[1], LANES):
        last, residual = load(state, (STEP, j)), load(state, (TRIAL, j))
        change = (
            load(state, (RESIDUAL, j))
            - residual
            + load(state, (WANTED, j)) * last * CURVATURE_DAMPING
        )
        store(state, (CHANGE, j), change)
        store(state, (RESIDUAL, j), residual)
        scaled = change * load(state, (METRIC, j))
        along = along + change * last
        across = across + scaled * change
        mixed = mixed + scaled * residual
    curvature = 0.0 if first else total(along)
    gain, alpha, beta = bend(curvature, total(across), total(mixed), slope, plain)
    rise = length = full(state, 0.0)
    for j in range(0, state.shape[1], LANES):
        residual = load(state, (RESIDUAL, j))
        new = (residual - load(state, (CHANGE, j)) * alpha) * load(state, (METRIC, j)) * gain
        new += load(state, (STEP, j)) * beta
        store(state, (STEP, j), new)
        rise, length = rise + residual * new, maximum(length, magnitude(new))
    return total(rise), largest(length) / plain


@step
def _move(terrain: Terrain, shrink: float, back: float) -> float:
    work, state = terrain.work, terrain.state
    up = down = full(state, 0.0)
    for j in range(0, state.shape[1], LANES):
        last = load(state, (STEP, j))
        shift = load(state, (SHIFT, j)) + last * (shrink - back)
        store(state, (STEP, j), last * shrink)
        store(state, (SHIFT, j), shift)
        store(work.scaling, j, exp2(shift * BITS))
        up, down = maximum(up, shift), maximum(down, 0.0 - shift)
    # It is the scalings' ratios that could make flushed entries matter, so one side may go further.
    highest, lowest = largest(up), largest(down)
    return max((highest + lowest) / 2, max(highest, lowest) / ONE_SIDED)


@step
def _cool(work: Gibbs, tiles: int, state: ndarray, epsilon: float) -> None:
    """Make the kernel at ``epsilon`` from that at four times it, which is cheaper than a build.

    The reference's weights are in the kernel once, and must be so afterwards.
    """
    for j in range(0, state.shape[1], LANES):
        weights = load(state, (WEIGHT, j))
        root = sqrt(weights)
        scaling = load(work.scaling, j) / (root * sqrt(root))
        store(work.scaling, j, if_positive(weights, scaling))
    raise_to_fourth(work, tiles)
    set_logits(work, state, epsilon)


@step
def take_reference(state: ndarray, reference: Tiled, size: int) -> float:
    """Fill in a standardised reference's own rows; return the least weight that matters."""
    clear(state)
    last, log, lightest = 0.0, -np.inf, 1.0
    for j in range(state.shape[1]):
        weight = reference.weights[j // LANES, 0, j % LANES]
        radius = reference.radii[j // LANES, j % LANES]
        if weight != last:  # most are the same, and a log is slow
            last, log = weight, np.log(weight)
        state[WEIGHT, j], state[WANTED, j], state[LOG_WEIGHT, j] = weight, weight, log
        if weight > 0:
            state[START, j], lightest = (
                min(radius, LINEAR_POTENTIAL_RADIUS) * radius / -2,
                min(weight, lightest),
            )
    return max(lightest, NEGLIGIBLE_WEIGHT_FACTOR / size)


@step
def count_stages(target: Summary, reference: Summary, dim: int, epsilon: float) -> int:
    """The annealing of :meth:`~torch_lot.solvers.entropic.problem.Problem.schedule`."""
    heat, stages = (
        target.variance
        * reference.variance
        * INITIAL_EPSILON_FACTOR
        * min(LOW_DIMENSION_LIMIT / dim, 1.0)
        / epsilon,
        0,
    )
    while 1 < heat < np.inf:
        heat, stages = heat / EPSILON_DECAY_FACTOR, stages + 1
    return stages


@step
def find_goal(state: ndarray, target: Summary, lightest: float, tol: float) -> float:
    """The goal of the same."""
    diameter = target.extent / np.sqrt(max(target.variance, 1.0)) + 1
    goal = np.sqrt(lightest) * 2 * MAP_ERROR_FACTOR * tol / diameter
    return min(max(goal, TOLERANCE_FLOOR_FACTOR * np.finfo(state.dtype).eps), tol)


@step
def anneal(
    work: Gibbs,
    tiles: int,
    state: ndarray,
    start: ndarray,
    stages: int,
    aim: Aim,
    slack: Slack | None,
) -> tuple[float, int]:
    """Solve from a potential, to the goal ``aim.tol``; return the error and the iterations.

    The last sweep is left in ``work``.
    """
    clear(state[POTENTIAL:])
    for j in range(len(start)):
        state[POTENTIAL, j] = start[j]
    error, spent, warmer = np.inf, 0, False
    for stage in range(stages, -1, -1):
        if stage > 0 and spent >= aim.max_iter - 1:
            continue
        goal = max(STAGE_TOLERANCE / (stages * stages), aim.tol) if stage > 0 else aim.tol
        heat, budget = (
            aim.epsilon * EPSILON_DECAY_FACTOR ** float(stage),
            aim.max_iter - spent - (stage > 0),
        )
        built = (
            stage == 0 and warmer and EPSILON_DECAY_FACTOR == 4
        )  # just once, since rounding is raised too
        if built:
            _cool(work, tiles, state, heat)
            take_tops(slack, work.factors, tiles, heat, True)
        terrain, drift = Terrain(work, tiles, state, heat, slack), 0.0 if built else np.inf
        error, count = climb(terrain, _measure, _turn, _move, drift, goal, budget)
        _absorb(state, heat)
        spent, warmer = spent + count, stage == 1
    return error, spent
