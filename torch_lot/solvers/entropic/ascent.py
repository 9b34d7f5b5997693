"""The entropic solve in torch, for any back end that can multiply by a Gibbs kernel.

Giving each target point its own mass leaves a concave function of the reference's potential,
whose gradient is the residual ``b - c`` of the reference's marginal. Sinkhorn's iteration climbs
it in the metric ``2 / (b + c)``. This adds the curvature seen along the last step (BFGS with a
memory of one) at the same cost a step, and a trust radius that doubles across the plateaus that
separated clusters make. Only slopes are compared, which float32 resolves to the end.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ...kernels.constants import (
    ABSORPTION_THRESHOLD,
    BACKTRACK_DECAY_ITERATIONS,
    CURVATURE_DAMPING,
    EPSILON_DECAY_FACTOR,
    INITIAL_TRUST_RADIUS,
    OVERSHOOT_RATIO,
    STAGE_TOLERANCE,
    TINY,
    UNMATCHED_MASS_FACTOR,
)
from .problem import Problem, Solution


class Kernel(Protocol):
    """``K_ij = exp(<x_i, slopes_j> + logits_j)``, up to a factor for each ``i``."""

    def build(self, slopes: Tensor, logits: Tensor) -> None:
        """Fix the kernel, from slopes ``(b, d, m)`` and logits ``(b, m)``."""

    def sums(self, scaling: Tensor, moments: bool) -> Tensor:
        """``sum_i K_ij u_i`` as ``(b, 1, m)``, where ``u = a / (K scaling)``.

        With ``moments``, ``sum_i K_ij u_i x_i`` follows it, making ``(b, 1 + d, m)``.
        """


class Terrain(Protocol):
    """The function that is climbed, by a shift ``(b, m)`` of the potential, over epsilon."""

    weights: Tensor  # the reference's, as of the last marginal
    damping: float

    def marginal(self, shift: Tensor) -> Tensor:
        """The mass that each reference point gets."""

    def steps(self, residual: Tensor, change: Tensor, metric: Tensor) -> tuple[Tensor, Tensor]:
        """The steps that would remove two residuals. Sinkhorn's multiply by the ``metric``."""

    def length(self, step: Tensor) -> Tensor:
        """The size ``(b, 1)`` of a step, which the trust radius bounds."""

    def rebased(self, shift: Tensor) -> Tensor:
        """The shift, less any part of it that the terrain has taken into its potential."""


class Scaled:
    """A terrain whose kernel is built once, and then scaled, until the scalings drift too far."""

    damping = CURVATURE_DAMPING

    def __init__(self, weights: Tensor, potential: Tensor, heat: Tensor) -> None:
        self.weights, self.potential, self.heat = weights, potential, heat
        self._build()

    def _build(self) -> None:
        """Make the kernel of the potential."""
        raise NotImplementedError

    def marginal(self, shift: Tensor) -> Tensor:
        raise NotImplementedError

    def steps(self, residual: Tensor, change: Tensor, metric: Tensor) -> tuple[Tensor, Tensor]:
        return residual * metric, change * metric

    def length(self, step: Tensor) -> Tensor:
        return step.abs().amax(1, keepdim=True)

    def rebased(self, shift: Tensor) -> Tensor:
        if not (drifted := self.length(shift) > ABSORPTION_THRESHOLD).any():
            return shift
        self.potential = torch.where(drifted, self.potential + shift * self.heat, self.potential)
        self._build()
        return shift.masked_fill(drifted, 0)


class _Balanced(Scaled):
    def __init__(self, problem: Problem, kernel: Kernel, potential: Tensor, heat: Tensor) -> None:
        self.kernel, self.slopes = kernel, problem.reference.points / heat[..., None]
        super().__init__(problem.reference.weights, potential, heat)

    def _build(self) -> None:
        self.kernel.build(self.slopes, self.potential / self.heat + self.weights.log())

    def marginal(self, shift: Tensor) -> Tensor:
        scaling = shift.exp()
        return self.kernel.sums(scaling, moments=False)[:, 0] * scaling


S = TypeVar("S", bound=Scaled)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)


def _turn(
    terrain: Terrain, step: Tensor, change: Tensor, residual: Tensor, metric: Tensor
) -> Tensor:
    """The BFGS step, given the last step and the change that it made in the residual."""
    plain, changed = terrain.steps(residual, change, metric)
    curvature, norm = _dot(change, step), _dot(changed, change)
    alpha = _dot(residual, step) / curvature
    beta = 2 * alpha - _dot(changed, residual) / norm
    bent = (plain - alpha * changed) * (curvature / norm) + beta * step
    return torch.where((curvature > TINY) & (norm > TINY), bent, plain)


def falls_short(residual: Tensor, metric: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
    """The errors ``(b, 1)``, and the rows that are above their goal or have a starved point."""
    error = residual.abs().sum(1, keepdim=True)
    starved = _dot(residual * metric, residual) > goal * (goal + UNMATCHED_MASS_FACTOR) * 5
    return error, (error > goal) | starved


def climb(terrain: Terrain, goal: Tensor, budget: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Run each row to its goal ``(b, 1)``. Returns the shift, the error and the iterations."""
    shift = step = residual = terrain.weights.new_zeros(len(goal), terrain.weights.shape[1])
    rise, radius = torch.zeros_like(goal), torch.full_like(goal, INITIAL_TRUST_RADIUS)
    count, active = torch.zeros_like(budget), torch.ones_like(goal, dtype=torch.bool)
    capped = ~active
    while True:
        marginal, weights = terrain.marginal(shift), terrain.weights
        trial, metric = weights - marginal, 2 / (weights + marginal + TINY)
        (error, short), slope = falls_short(trial, metric, goal), _dot(trial, step)
        count += active
        active = active & short & (count < budget)
        if not active.any():
            return shift, error, count

        back = slope * (1 + count / BACKTRACK_DECAY_ITERATIONS) < -OVERSHOOT_RATIO * rise
        radius = torch.where(capped & (slope > rise / 2), radius * 2, radius)
        radius = torch.where(back, (radius / 2).clamp_min(INITIAL_TRUST_RADIUS), radius)
        change = residual - trial + terrain.damping * weights * step
        new = _turn(terrain, step, change, trial, metric)
        length = terrain.length(new)
        capped = ~back & (length > radius)
        new = torch.where(capped, new * (radius / length), new)
        shrink = (rise / (rise - slope)).clamp(0.1, 0.7)
        move = torch.where(back, step * (shrink - 1), new)
        step, residual = torch.where(back, step * shrink, new), torch.where(back, residual, trial)
        rise, shift = _dot(residual, step), torch.where(active, shift + move, shift)
        shift = terrain.rebased(shift)


def cooled(
    problem: Problem, terrain_at: Callable[[Tensor, Tensor], S]
) -> tuple[S, Tensor, Tensor, Tensor]:
    """Anneal on terrains made from a potential and an epsilon.

    Returns the last of them, its shift, and each row's error and iterations ``(b,)``.
    """
    stages, goal = (column[:, None] for column in problem.schedule())
    potential = problem.start().expand(len(goal), -1)
    spent = torch.zeros_like(stages, dtype=torch.int64)
    for stage in range(int(stages.max()) if problem.anneals else 0, -1, -1):
        # A row that needs fewer stages than its batch mates waits, so they cannot affect it.
        joined = (stages >= stage) & ((spent < problem.max_iter - 1) | (stage == 0))
        aim = goal.maximum(STAGE_TOLERANCE / stages**2).where(joined, torch.inf) if stage else goal
        heat = torch.full_like(goal, problem.epsilon * EPSILON_DECAY_FACTOR**stage)
        budget = problem.max_iter - spent - int(stage > 0)
        terrain = terrain_at(potential, heat)
        shift, error, count = climb(terrain, aim, budget)
        potential, spent = terrain.potential + shift * heat, spent + count * joined
    return terrain, shift, error[:, 0], spent[:, 0]


def ascend(problem: Problem, kernel: Kernel) -> Solution:
    """Solve to tolerance."""
    terrain, shift, error, spent = cooled(problem, partial(_Balanced, problem, kernel))
    maps = maps_from(kernel.sums(shift.exp(), moments=True))
    return Solution(maps, terrain.potential + shift * terrain.heat, error, spent)


def maps_from(sums: Tensor) -> Tensor:
    """The maps ``(b, m, d)`` from a kernel's sums. A point that gets no mass goes to the centre."""
    return (sums[:, 1:] / (sums[:, :1] + TINY)).mT
