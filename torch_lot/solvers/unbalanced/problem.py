"""The problem, in the reference's frame.

With ``rho = reach^2``, the plan minimises

    <P, |x - y|^2 / 2> + epsilon KL(P | a b^T) + rho KL(P 1 | a) + rho KL(P^T 1 | b).

It is a mass times the balanced plan between two *tilted* measures. At the reference's potential
``g``, with ``S_i = sum_j b_j exp((g_j - |x_i - y_j|^2 / 2) / epsilon)``, those have the weights

    a_i S_i^(epsilon / (rho + epsilon)) / A        b_j exp(-g_j / rho) / B

where ``A`` and ``B`` make each sum to 1. Neither depends on a constant in ``g``, along which
Sinkhorn's iteration would crawl, and the mass has a closed form. So the entropic ascent solves it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.constants import MAX_FLOAT32_LOGIT
from ..entropic.problem import Problem
from ..method import Pair
from ..settings import Settings
from ..standardising import Standardised

# No arc carries more than exp(-cost / (2 rho + epsilon)). Points whose arcs are all below
# exp(-NEGLIGIBLE) are left out, so that they cost the others no precision.
NEGLIGIBLE = 30.0
# Where a reference point has no mass in reach, its features grow as the root of any that is added.
# So the tilts of weightless points, which are those slopes, are held to this.
STEEPEST = 1e3
SPAN = 80.0  # of the tilts' logs, which keeps them in float32's range


@dataclass(frozen=True)
class Loose(Problem):
    """Its potentials are for the cost ``|x - y|^2 / 2``."""

    reach: float = 1.0

    @property
    def rho(self) -> float:
        """The weight of the marginals."""
        return self.reach**2

    @property
    def kappa(self) -> float:
        """The length that a change of mass is measured in."""
        return math.sqrt(2) * self.reach

    @property
    def far(self) -> Tensor:
        """``(b, n)``, the target's points that were left out."""
        assert self.target.outliers is not None
        return self.target.outliers

    def start(self) -> Tensor:
        return torch.zeros_like(self.reference.weights) if self.warm is None else self.warm

    def from_costs(self, potentials: Tensor) -> Tensor:
        return potentials


def horizon(blur: float, reach: float) -> float:
    """How far beyond the reference a point may be, and still count."""
    return math.sqrt(2 * NEGLIGIBLE * (2 * reach**2 + blur**2))


def resolved(blur: float, reach: float, dtype: torch.dtype) -> float:
    """The largest product of two points' lengths that a precision resolves."""
    return MAX_FLOAT32_LOGIT * min(blur, reach) ** 2 * (1 if dtype == torch.float32 else 1e3)


def largest_product(problem: Problem) -> Tensor:
    """``(b,)``, of a reference point's length and any other's."""
    return problem.reference.extent * problem.reference.extent.maximum(problem.target.extent)


def _framed(points: Tensor, centre: Tensor, unit: Tensor) -> Tensor:
    return ((points.double().mT - centre) / unit).nan_to_num_(0, 0, 0)


def problem_of(pair: Pair, settings: Settings, reach: float) -> Loose:
    """In float64. A row with nothing in reach is not usable, and is solved as a single point."""
    target, reference = pair.target.standard, pair.reference.standard
    unit = reference.scale.where(reference.extent[:, None, None] > 0, 1)
    x = _framed(pair.target.block.points, reference.centre, unit)
    radii = x.square().sum(1).sqrt_().expand_as(target.weights)
    far = radii > reference.extent[:, None] + horizon(settings.blur, reach)
    weights = target.weights.where(~far & (target.usable & reference.usable)[:, None], 0)
    usable, radii = weights.any(1), radii.where(weights > 0, 0)
    far |= ~usable[:, None]
    weights[:, 0] += ~usable
    framed = Standardised(
        points=x.where(~far[:, None], 0),
        weights=weights,
        centre=reference.centre.expand(len(weights), -1, -1),
        scale=unit.expand(len(weights), 1, 1),
        mass=target.mass,
        variance=(radii.square() * weights).sum(1),
        extent=radii.amax(1),
        sound=target.sound,
        usable=usable,
        outliers=far,
    )
    options = settings.blur, settings.tol, settings.max_iter
    return Loose(framed, reference._replace(scale=unit), *options, reach=reach)


class Tilt(NamedTuple):
    """What one side's weights are multiplied by."""

    ratios: Tensor  # (b, n), such that the products sum to 1
    level: Tensor  # (b, 1): the log of the sum that they were divided by

    @classmethod
    def of(cls, weights: Tensor, logs: Tensor) -> "Tilt":
        """From the logs ``(b, n)`` of the factors, which may be of any size."""
        top = logs.detach().masked_fill(weights == 0, -torch.inf).amax(1, keepdim=True)
        factors = (logs - top).clamp(-SPAN, SPAN).exp()
        most = STEEPEST * (weights * factors).detach().sum(1, keepdim=True)
        factors = factors.where(weights > 0, factors.minimum(most))
        total = (weights * factors).sum(1, keepdim=True)
        return cls(factors / total, top + total.log())


def plan_mass(target: Tilt, reference: Tilt, epsilon: float | Tensor, rho: float) -> Tensor:
    """``(b, 1)``, from ``log A`` and ``log B``."""
    return ((rho * reference.level + (rho + epsilon) * target.level) / (2 * rho + epsilon)).exp()
