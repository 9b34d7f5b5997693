"""Damped Newton steps in float64, for the rows whose derivatives a tolerance does not settle.

When both sides split into groups of equal mass, the plan nearly falls apart, and only weak links
hold the groups together. They hardly touch the map, but any mass that is added to a group must
cross them, so they decide the derivative by the weights.

Where a link is too weak for float64 to see, the map has a kink. The reference's weights are
therefore tilted, so slightly that only such links notice: each must then carry the tilt, and
becomes visible. Opposite tilts give the two sides of the kink, and callers take their mean.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.constants import (
    EPSILON_DECAY_FACTOR,
    MAX_LOG_PLAN_GROWTH,
    MAX_NEWTON_STEPS,
    NEWTON_STEP_TOLERANCE,
    PLATEAU_STEP_LENGTH,
    WEIGHT_PERTURBATION,
)
from ...measures.numerics import BITS
from .laplacian import RIDGE, Laplacian, Solver
from .problem import Problem, Solution
from .tiles import Tiles, maps_at, split


def pattern(weights: Tensor) -> Tensor:
    """A fixed change of the weights ``(b, m)``, of about their size, in which no group balances."""
    turns = torch.arange(1, 1 + weights.shape[1], device=weights.device).double().square()
    irregular = (turns * 0.5**0.5).frac() * 2 - 1
    change = (irregular + irregular.sign()).to(weights.dtype) * weights
    return change - weights * change.sum(1, keepdim=True)


def _level(values: Tensor, weights: Tensor) -> Tensor:
    """Less their median, so that an outlier's value costs the others no precision."""
    return values - values.where(weights > 0, torch.nan).nanmedian(1, keepdim=True).values


def _safe_times(tiles: Tiles, weights: Tensor, step: Tensor) -> Tensor:
    """How many times ``(b, 1)`` a step can be taken. An arc may grow freely while it is unseen."""
    most = step.new_zeros(len(step))
    for part in tiles.parts():
        logs = tiles.scores(part).div_(BITS).log_softmax(1)
        growth = step[..., None] - step[:, None] @ logs.exp()
        seen = (WEIGHT_PERTURBATION * weights).log()[..., None] - tiles.target.weights[
            :, None, part
        ].log()
        room = seen.sub(logs).clamp_min_(MAX_LOG_PLAN_GROWTH)
        most = most.maximum(growth.div_(room).nan_to_num_(0).amax((1, 2)))
    return 1 / most[:, None]


def settle(
    problem: Problem,
    potentials: Tensor,
    tilt: float,
    weak_links: bool,
    steps: int = MAX_NEWTON_STEPS,
) -> tuple[Tensor, Tensor]:
    """Improve float64 potentials ``(b, m)``; return them, and which rows ``(b,)`` fell short.

    Args:
        problem: In float64.
        potentials: Near the answer.
        tilt: 1, -1, or 0 for none.
        weak_links: Whether those must settle too, or just the links that carry most of the mass.
        steps: The most that it may take.
    """
    parts = [
        _settle(part, potentials[rows].clone(), tilt, weak_links, steps)
        for rows, part in split(problem.weighty())
    ]
    found, short = zip(*parts, strict=True)
    return torch.cat(found), torch.cat(short)


def _settle(
    problem: Problem, potentials: Tensor, tilt: float, weak_links: bool, steps: int
) -> tuple[Tensor, Tensor]:
    rows = (~problem.unsolvable).nonzero()[:, 0]  # those that are not done
    has_failed = torch.zeros_like(problem.unsolvable)
    radius = potentials.new_full((len(rows), 1), MAX_LOG_PLAN_GROWTH)
    for _ in range(steps):
        if len(rows) == 0:
            break
        part = problem.rows(rows)
        weights, tiles = part.reference.weights, Tiles.of_solution(part, potentials[rows])
        laplacian = Laplacian.of(tiles, weights)
        residual = weights + tilt * WEIGHT_PERTURBATION * pattern(weights) - laplacian.marginal
        damping = residual.abs() / radius  # holds the step within the radius
        solve = laplacian.solver(damping)
        found, failed = solve(residual[..., None])
        has_failed[rows] = failed
        step = (found[..., 0] * (weights > 0)).masked_fill_(failed[:, None], 0)
        length, fraction = (
            step.abs().amax(1, keepdim=True),
            _safe_times(tiles, weights, step).clamp_max(1),
        )
        if (adrift := (length > PLATEAU_STEP_LENGTH) & (fraction == 1)).any():
            further = _across_plateau(tiles, weights, solve, step)
            step = further.where(adrift & (further.abs().amax(1, keepdim=True) > 4 * length), step)
        move = _level(step, weights) * fraction * problem.epsilon
        potentials[rows] = _level(potentials[rows], weights) + move

        done = (length[:, 0] < NEWTON_STEP_TOLERANCE) & (
            damping <= 0.1 * WEIGHT_PERTURBATION * weights
        ).all(1)
        if not weak_links:
            done |= _strong_links_settled(laplacian, residual.abs())
        done |= failed
        radius = radius * torch.where(length < 0.1, 1e4, 4 * fraction)
        rows, radius = rows[~done], radius.clamp(MAX_LOG_PLAN_GROWTH, 1e12)[~done]
    return potentials, has_failed.index_fill_(0, rows, True)


def _across_plateau(tiles: Tiles, weights: Tensor, solve: Solver, step: Tensor) -> Tensor:
    """Only the ridge holds back a group that has no link in sight. This step moves it alone."""
    alone = solve((RIDGE[torch.float64] * weights * step)[..., None])[0][..., 0]
    return alone * _safe_times(tiles, weights, alone).clamp_max(1e6)


def _strong_links_settled(laplacian: Laplacian, errors: Tensor) -> Tensor:
    beside_links = errors.sum(1) < 1e-6 * laplacian.degrees().sum(1) + 10 * WEIGHT_PERTURBATION
    return beside_links & (errors <= 1e-6 * laplacian.weights).all(1)


def anneal(problem: Problem, steps: int) -> Solution:
    """Solve from the start by Newton steps, which cross plateaus that stall the ascent."""
    hottest = (problem.target.extent * problem.reference.extent).max().item() / problem.epsilon
    stages = math.ceil(math.log(max(hottest, 1), EPSILON_DECAY_FACTOR))
    potentials = problem.target.weights.new_zeros(problem.shape[0], problem.shape[2])
    for stage in range(stages, -1, -1):
        warmer = replace(problem, blur=problem.blur * EPSILON_DECAY_FACTOR ** (stage / 2))
        potentials, _ = settle(warmer, potentials, 1, False, steps // (stages + 2))
    if problem.tol < 100 * WEIGHT_PERTURBATION:  # the tilt itself would be too much
        potentials, _ = settle(problem, potentials, 0, True, min(steps // (stages + 2), 30))
    weights = problem.reference.weights
    marginal = Laplacian.of(Tiles.of_solution(problem, potentials), weights).marginal
    error = (weights - marginal).abs().sum(1)
    counts = torch.full_like(error, problem.max_iter, dtype=torch.int64)
    return Solution(maps_at(problem, potentials), potentials, error, counts)
