"""The terrain that the entropic ascent climbs for unbalanced transport, in torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..entropic import backends, geomloss, keops
from ..entropic.ascent import Scaled, cooled, maps_from
from ..entropic.problem import Solution, piecewise
from ..entropic.tiles import PAIRED_FLOOR, split
from .kernels import Dense, Kernel, Lazy
from .problem import Loose, Tilt, plan_mass


class Tilted(Scaled):
    """Both sides' weights follow the potential. See :mod:`.problem`.

    Attributes:
        tilts: The target's and the reference's, as of the last marginal.
        flows: ``(b, n)``, the target's tilted weights over the kernel's totals.
    """

    def __init__(self, problem: Loose, kernel: Kernel, potential: Tensor, heat: Tensor) -> None:
        self.problem, self.kernel = problem, kernel
        self.firmness = problem.rho / (problem.rho + heat)  # the length of Sinkhorn's step
        super().__init__(problem.reference.weights, potential, heat)

    def _build(self) -> None:
        self.kernel.fix(self.potential, self.heat)

    def marginal(self, shift: Tensor) -> Tensor:
        problem, scaling = self.problem, shift.exp()
        a, b, totals = (
            problem.target.weights,
            problem.reference.weights,
            self.kernel.totals(scaling),
        )
        logs = (self.kernel.logs + totals.log()) * (self.heat / (problem.rho + self.heat))
        potential = self.potential + shift * self.heat
        self.tilts = Tilt.of(a, logs), Tilt.of(b, potential / -problem.rho)
        self.weights = b * self.tilts[1].ratios
        self.flows = torch.threshold_(a * self.tilts[0].ratios, PAIRED_FLOOR[a.dtype], 0) / totals
        return self.kernel.gathered(self.flows[:, None])[:, 0] * scaling

    def steps(self, residual: Tensor, change: Tensor, metric: Tensor) -> tuple[Tensor, Tensor]:
        return super().steps(residual, change, metric * self.firmness)

    def length(self, step: Tensor) -> Tensor:
        return super().length(step) / self.firmness

    def mass(self) -> Tensor:
        """The plan's ``(b, 1)``."""
        return (
            plan_mass(*self.tilts, self.heat, self.problem.rho) * ~self.problem.unsolvable[:, None]
        )

    def maps(self) -> Tensor:
        """``(b, m, d)``. A point that gets no mass stays where it is."""
        flows = self.flows[:, None]
        sums = self.kernel.gathered(torch.cat([flows, flows * self.problem.target.points], 1))
        return maps_from(sums).where(sums[:, 0, :, None] > 0, self.problem.reference.points.mT)


def values_of(problem: Loose, maps: Tensor, matched: Tensor) -> Tensor:
    """``r_j (T_j - y_j, kappa)`` as ``(b, m, d + 1)`` in the data's units, from ``r`` ``(b, m)``.

    ``r`` is to come from the potential. The marginal's own error would be magnified by ``kappa``.
    """
    moves = torch.nn.functional.pad(maps - problem.reference.points.mT, (0, 1), value=problem.kappa)
    return moves * (matched * (problem.reference.weights > 0))[..., None] * problem.reference.scale


def _finish(kind: Callable[[Loose], Kernel], problem: Loose) -> Solution:
    terrain, shift, error, spent = cooled(problem, partial(Tilted, problem, kind(problem)))
    values = values_of(problem, terrain.maps(), terrain.mass() * terrain.tilts[1].ratios)
    return Solution(values, terrain.potential + shift * terrain.heat, error, spent)


def solve(backend: str, problem: Loose) -> Solution:
    """A solution whose maps are :func:`values_of`."""
    problem = problem.weighty()
    on_keops = backends.chosen(backend, problem) == "keops"
    finish = partial(_finish, Lazy if on_keops else Dense)
    if on_keops:
        with keops.building(problem):
            return finish(geomloss.warmed(problem, finish, on_keops))
    if backend == "geomloss":
        return piecewise(
            lambda part: finish(geomloss.warmed(part, finish, on_keops)), split(problem)
        )
    return piecewise(finish, split(problem))
