"""The ascent between two grids, from coarse to fine."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...method import lazily
from ..ascent import climb
from .image import Image
from .kernel import Coupling, Gaussian
from .levels import DAMPING, Levels

WARMEST = 0.25  # the blur to start from, in standard units
HANDOVER = 3e-3  # the error at which a coarse grid hands over
ALONE = 2**18  # pixels; a single image of more has all the threads share each sweep
SINKHORN = 2  # plain steps on a new grid, which feed any starved point at once


class _Terrain:
    """See :class:`~torch_lot.solvers.entropic.ascent.Terrain`. In logarithms nothing drifts."""

    damping = DAMPING

    def __init__(self, coupling: Coupling, potential: Tensor) -> None:
        self.coupling, self.potential, weights = coupling, potential, coupling.reference.weights
        self.levels = Levels(coupling.reference.lattice, coupling.blur, weights.device)
        self.shape, self.grid = weights.shape, coupling.reference.lattice.shape
        self.weights = weights.reshape(-1, math.prod(self.grid))

    def marginal(self, shift: Tensor) -> Tensor:
        self.coupling.fix(self.potential + shift.view(self.shape))
        return self.coupling.marginal().view_as(self.weights)

    def steps(self, residual: Tensor, change: Tensor, metric: Tensor) -> tuple[Tensor, Tensor]:
        both, metric = torch.cat([residual, change]).view(2, *self.shape), metric.view(self.shape)
        found = (both * metric).add_(self.levels.steps(both, 1 / metric))
        return found[0].view_as(residual), found[1].view_as(residual)

    def length(self, step: Tensor) -> Tensor:
        """Only differences between neighbours change the plan."""
        cells = step.unflatten(1, self.grid)
        slopes = [cells.diff(dim=axis) for axis, count in enumerate(self.grid, 1) if count > 1]
        return torch.stack([x.abs().flatten(1).amax(1) for x in slopes or [step]]).amax(0)[:, None]

    def rebased(self, shift: Tensor) -> Tensor:
        return shift


class Climbed(NamedTuple):
    """A solved coupling, which is yet to be fixed at its potential."""

    coupling: Coupling
    potential: Tensor
    error: Tensor  # (rows,), or (1,) for an image without that axis
    iterations: Tensor  # the same


def refine(
    coupling: Coupling, potential: Tensor, goal: float, budget: int, feeds: int = 0
) -> Climbed:
    """Climb from a potential that is near, after some plain steps."""
    lattice = coupling.reference.lattice
    cells = math.prod(lattice.shape)
    if (
        potential.is_cpu
        and len(lattice.shape) == 2
        and (cells <= ALONE or potential.numel() > cells)
    ):
        levels = Levels(lattice, coupling.blur, potential.device)
        aim = feeds, float(goal), int(budget)
        return Climbed(
            coupling, *lazily(".batches", __package__).refine(coupling, levels, potential, aim)
        )
    for _ in range(feeds):
        coupling.fix(potential)
        potential = coupling.balanced()
    terrain = _Terrain(coupling, potential)
    goals = potential.new_full((len(terrain.weights), 1), goal)
    shift, error, count = climb(terrain, goals, torch.full_like(goals, budget, dtype=torch.int64))
    return Climbed(coupling, potential + shift.view_as(potential), error[:, 0], count[:, 0])


def _carried(solved: Climbed, fine: Coupling) -> Tensor:
    """A coarse solution's potential at the places of a finer reference."""
    coarse = solved.coupling
    coarse.fix(solved.potential)
    lattices, device = (coarse.target.lattice, fine.reference.lattice), coarse.by_target.device
    logs = Gaussian(*lattices, coarse.blur, coarse.dtype, device)(coarse.by_target)[0]
    return logs * -((coarse.blur / fine.blur) ** 2)


def solve(
    target: Image, reference: Image, blur: float, dtype: torch.dtype, goal: float, budget: int
) -> Climbed:
    """Halve the blur, and the cells with it, until both are the problem's own."""
    last, spent = None, 0
    for level in range(max(math.ceil(math.log2(WARMEST / blur)), 0), -1, -1):
        heat = blur * 2**level
        first, second = (each.pooled(2 * heat) if level else each for each in (target, reference))
        coupling = Coupling(first, second, heat, dtype)
        potential = torch.zeros_like(coupling.reference.weights)
        if last is not None:
            potential = _carried(last, coupling)
        aim = max(goal, HANDOVER) if level else goal
        last = refine(coupling, potential, aim, max(budget - spent - level, 1), SINKHORN)
        spent += int(last.iterations.max())
    assert last is not None
    return last._replace(iterations=torch.full_like(last.iterations, spent))
