"""Generalised geodesics ``Z_t = Y - V1 + t (V1 + V2)``, and the nearest point on one."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..measures.numerics import or_one
from ..solvers.exact.matching import Match, Matcher

GRID = (0.0, 0.25, 0.5, 0.75, 1.0)  # the times that a search starts from


class Curve(NamedTuple):
    """A curve of measures that all have the weights ``b``."""

    centre: Tensor  # Y, (m, d)
    weights: Tensor  # b, (m,)
    v1: Tensor  # (m, d)
    v2: Tensor  # (m, d)

    @property
    def velocity(self) -> Tensor:
        """``V1 + V2``."""
        return self.v1 + self.v2

    def dot(self, first: Tensor, second: Tensor) -> Tensor:
        """The inner product of fields ``(..., m, d)`` in L2(b)."""
        return (first * second).sum(-1) @ self.weights

    def norm(self, field: Tensor) -> Tensor:
        """The norm in L2(b), with gradient zero at zero."""
        return torch.linalg.vector_norm(field * self.weights.sqrt()[:, None], dim=(-2, -1))

    def at(self, times: Tensor) -> Tensor:
        """The supports ``(len(times), m, d)``."""
        return self.centre - self.v1 + times[:, None, None] * self.velocity

    def nearest(self, maps: Tensor) -> Tensor:
        """The times ``(B,)`` in [0, 1] that minimise the cost of plans with these maps."""
        along = self.dot(maps - self.centre + self.v1, self.velocity)
        return (along / or_one(self.dot(self.velocity, self.velocity))).clamp(0, 1)

    def misalignment(self) -> Tensor:
        """``Omega = (<V1, V2> - |V1| |V2|)^2``, which is zero if the curve passes through ``Y``."""
        return (self.dot(self.v1, self.v2) - self.norm(self.v1) * self.norm(self.v2)).square()


class Nearest(NamedTuple):
    """Where each measure is nearest to a curve."""

    times: Tensor  # (B,)
    costs: Tensor  # (B,), squared distances
    match: Match


def refine(matcher: Matcher, curve: Curve, times: Tensor, nearby: bool = True) -> Nearest:
    """Solve the plans at these times, then move each time to the best for its plan."""
    match = matcher.match(curve.at(times), nearby)
    times = curve.nearest(match.maps)
    return Nearest(times, matcher.cost(match, curve.at(times)), match)


def search(matcher: Matcher, curve: Curve) -> Nearest:
    """Search the grid of times, and refine the best one of each measure."""
    tries = [refine(matcher, curve, curve.weights.new_tensor([t]), False)[:2] for t in GRID]
    times, costs = (torch.stack(field) for field in zip(*tries, strict=True))
    best = refine(matcher, curve, times.gather(0, costs.argmin(0, keepdim=True))[0], False)
    return refine(matcher, curve, refine(matcher, curve, best.times).times)
