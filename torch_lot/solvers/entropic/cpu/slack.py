"""What the compiled ascent does differently for :mod:`torch_lot.solvers.unbalanced.problem`.

Its steps take a :class:`Slack`, or None for balanced transport. Numba then compiles these away.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ....measures.numerics import BITS
from ...jit.elementary import exp2, log
from ...jit.lanes import LANES, full, if_above, if_positive, largest, load, maximum, store, total
from ...jit.steps import step
from .state import POTENTIAL, SHIFT, START, WANTED, WEIGHT

GIVE, LEVEL, TOTAL, LOG_WANTED = range(4)  # the entries of `numbers`


class Slack(NamedTuple):
    """One thread's memory. The kernel's own weights are the tilted ones."""

    rho: float
    weights: ndarray  # (tiles, LANES): a_i
    halves: ndarray  # (tiles, LANES): |x_i|^2 / 2
    tops: ndarray  # (tiles, LANES): the exponents that a build took off, in bits
    tilts: ndarray  # (tiles, LANES): the tilts' logs at totals of 1, in bits, less the level
    # epsilon / (rho + epsilon); that level; the tilted weights' sum; and log B, in float64.
    numbers: ndarray


@step
def firmness(slack: Slack | None, epsilon: float) -> float:
    """The length of Sinkhorn's step."""
    if slack is None:
        return 1.0
    return slack.rho / (slack.rho + epsilon)


@step
def log_tilt(rho: float, epsilon: float, top: Any, halves: Any) -> Any:
    """In bits, of points whose kernel's totals are 1."""
    return top * (epsilon / (rho + epsilon)) - halves * (BITS / (rho + epsilon))


@step
def take_tops(slack: Slack | None, left: ndarray, tiles: int, epsilon: float, raised: bool) -> None:
    """Take what a build, or raising the kernel to the fourth power, has ``left``."""
    if slack is None:
        return
    zero, level = full(left, 0.0), full(left, -np.inf)
    for t in range(tiles):
        top = load(left, (t, 0, 0))
        if raised:
            top = (load(slack.tops, (t, 0)) + log(top) * BITS) * 4.0
        tilts = log_tilt(slack.rho, epsilon, top, load(slack.halves, (t, 0)))
        tilts = if_above(load(slack.weights, (t, 0)), zero, tilts, full(left, -np.inf))
        store(slack.tops, (t, 0), top)
        store(slack.tilts, (t, 0), tilts)
        level = maximum(level, tilts)
    slack.numbers[GIVE], slack.numbers[LEVEL] = epsilon / (slack.rho + epsilon), largest(level)
    for t in range(tiles):
        store(slack.tilts, (t, 0), load(slack.tilts, (t, 0)) - largest(level))


@step
def flows(weights: ndarray, t: int, totals: Any, slack: Slack | None) -> Any:
    """One tile's weights, which are tilted here, over the kernel's totals."""
    if slack is not None:
        tilts = load(slack.tilts, (t, 0)) + log(totals) * (slack.numbers[GIVE] * BITS)
        store(weights, (t, 0, 0), load(slack.weights, (t, 0)) * exp2(tilts))
    return load(weights, (t, 0, 0)) / totals


@step
def log_wanted(state: ndarray, j: int, rho: float, epsilon: float) -> Any:
    """``-g / rho`` on some lanes. The state's potential lacks ``|y|^2 / 2``, as its start does."""
    moved = load(state, (POTENTIAL, j)) - load(state, (START, j))
    return (moved + load(state, (SHIFT, j)) * epsilon) * (-1 / rho)


@step
def tilt_reference(
    slack: Slack | None, state: ndarray, weights: ndarray, tiles: int, sums: ndarray, epsilon: float
) -> None:
    """After a sweep, set what the reference wants, and make both sides' masses 1."""
    if slack is None:
        return
    zero = mass = wanted = full(state, 0.0)
    level = nothing = full(state, -np.inf)
    for t in range(tiles):
        mass += load(weights, (t, 0, 0))
    for j in range(0, state.shape[1], LANES):
        logs = log_wanted(state, j, slack.rho, epsilon)
        level = maximum(level, if_above(load(state, (WEIGHT, j)), zero, logs, nothing))
    for j in range(0, state.shape[1], LANES):
        logs, own = log_wanted(state, j, slack.rho, epsilon), load(state, (WEIGHT, j))
        own = if_positive(own, own * exp2((logs - largest(level)) * BITS))
        store(state, (WANTED, j), own)
        wanted += own
    for j in range(0, state.shape[1], LANES):
        store(state, (WANTED, j), load(state, (WANTED, j)) / total(wanted))
        store(sums, (j // LANES, 0, 0), load(sums, (j // LANES, 0, 0)) / total(mass))
    slack.numbers[TOTAL] = total(mass)
    slack.numbers[LOG_WANTED] = largest(level) + np.log(np.float64(total(wanted)))
