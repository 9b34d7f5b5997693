"""What a back end is given, and what it returns."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from ...kernels.constants import (
    EPSILON_DECAY_FACTOR,
    INITIAL_EPSILON_FACTOR,
    LINEAR_POTENTIAL_RADIUS,
    LOW_DIMENSION_LIMIT,
    MAP_ERROR_FACTOR,
    NEGLIGIBLE_WEIGHT_FACTOR,
    TOLERANCE_FLOOR_FACTOR,
)
from ...measures.numerics import less_mean, or_one
from ..standardising import Standardised

MEMORY_BUDGET = 2**29  # bytes of kernel matrices that a call may hold at once


class Solution(NamedTuple):
    """One solved row for each target, in standard units."""

    maps: Tensor  # (b, m, d)
    potentials: Tensor  # (b, m): P_ij is proportional to b_j exp((<x_i, y_j> + g_j) / epsilon)
    error: Tensor  # (b,): L1 error of the reference's marginal; the target's is met exactly
    iterations: Tensor  # (b,)


@dataclass(frozen=True)
class Problem:
    """Transport ``b`` targets to one reference, or each to its own."""

    target: Standardised
    reference: Standardised
    blur: float
    tol: float
    max_iter: int
    warm: Tensor | None = None  # (b, m): potentials to start from
    heat: float = 0.0  # the epsilon that those are fit for, if annealing must go on from there
    reach: float | None = None  # of unbalanced transport

    @property
    def epsilon(self) -> float:
        """The weight of the entropy."""
        return self.blur**2

    @property
    def anneals(self) -> bool:
        """Whether any row could have stages."""
        return self.warm is None or self.heat > self.epsilon

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The number of rows, target points, reference points and dimensions."""
        rows, dim, count = self.target.points.shape
        return rows, count, self.reference.weights.shape[1], dim

    @cached_property
    def unsolvable(self) -> Tensor:
        """Which rows ``(b,)`` are bad or empty. Solvers pass over them."""
        return ~(self.target.usable & self.reference.usable)

    @property
    def squashed(self) -> bool:
        """Whether it has far points, which may have been drawn in."""
        return self.target.factors is not None

    def positions(self) -> Tensor:
        """The target's points ``(b, d, n)`` that maps are made of."""
        points, factors = self.target.points, self.target.factors
        return points if factors is None else points / factors[:, None]

    def start(self) -> Tensor:
        """Potentials ``(b or 1, m)``: the identity map's, flattened far from the centre."""
        if self.warm is not None:
            return self.warm
        radii = self.reference.points.square().sum(1).sqrt_()
        return radii.clamp_max(LINEAR_POTENTIAL_RADIUS).mul_(radii).div_(-2)

    def from_costs(self, potentials: Tensor) -> Tensor:
        """Its own form of potentials ``(b, m)`` that are for the cost ``|x - y|^2 / 2``."""
        y, b = self.reference[:2]
        return less_mean(potentials - y.square().sum(1) / 2, b)

    def schedule(self) -> tuple[Tensor, Tensor]:
        """Each row's number of annealing stages ``(b,)`` and the error to stop at ``(b,)``.

        Heavy tails start hotter, and many dimensions, where scores are small, cooler. The goal is
        ``tol`` or less: an error ``e`` can send mass ``e / 2`` across the target to a point of
        weight ``b``, which moves the map by the diameter times ``e / (2 sqrt(b))``. The goal holds
        that to ``MAP_ERROR_FACTOR tol`` of the RMS radius, for the lightest relevant point.
        """
        target, (_, _, size, dim) = self.target, self.shape
        warmth = INITIAL_EPSILON_FACTOR * min(LOW_DIMENSION_LIMIT / dim, 1) / self.epsilon
        heat = (
            (target.variance * self.reference.variance)
            .mul_(warmth)
            .masked_fill_(self.unsolvable, 0)
        )
        if self.warm is not None:
            heat.clamp_max_(self.heat / self.epsilon)
        stages = heat.clamp_min_(1).log_().div_(math.log(EPSILON_DECAY_FACTOR)).ceil_().int()
        diameter = target.variance.clamp_min(1).rsqrt_().mul_(target.extent).add_(1)
        lightest = (
            or_one(self.reference.weights).amin(1).clamp_min_(NEGLIGIBLE_WEIGHT_FACTOR / size)
        )
        goal = lightest.sqrt_().mul_(2 * MAP_ERROR_FACTOR * self.tol) / diameter
        goal.clamp_(min(self.tol, TOLERANCE_FLOOR_FACTOR * torch.finfo(goal.dtype).eps), self.tol)
        return stages, goal.masked_fill_(self.unsolvable, math.inf)

    def weighty(self) -> Self:
        """The same problem without the targets' weightless points."""
        return replace(self, target=self.target.weighty())

    def rows(self, index: slice | Tensor) -> Self:
        """Some of its rows."""
        target, reference = self.target.rows(index), self.reference.rows(index)
        warm = None if self.warm is None else self.warm[index]
        return replace(self, target=target, reference=reference, warm=warm)

    def split(self, entries: int) -> Iterator[tuple[slice, Self]]:
        """Cut into runs of rows whose matrices hold ``entries`` entries, or into single rows."""
        total, count, size, _ = self.shape
        length = max(entries // (max(count, size) * size), 1)
        for start in range(0, total, length):
            rows = slice(start, start + length)
            yield rows, self if length >= total else self.rows(rows)

    def blank_solution(self) -> Solution:
        """Uninitialised tensors for a kernel to fill."""
        (rows, _, size, dim), new = self.shape, self.target.points.new_empty
        counts = new(rows, dtype=torch.int64)
        return Solution(new(rows, size, dim), new(rows, size), new(rows), counts)


P = TypeVar("P", bound=Problem)


def piecewise(solve: Callable[[P], Solution], parts: Iterable[tuple[slice, P]]) -> Solution:
    """Solve the parts that a problem was split into, and join the solutions."""
    solutions = [solve(part) for _, part in parts]
    return Solution(*(torch.cat(field) for field in zip(*solutions, strict=True)))
