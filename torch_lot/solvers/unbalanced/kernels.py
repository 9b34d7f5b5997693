"""Shares that remember the sums ``S_i`` which they were divided by: in tiles, or on KeOps."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from ...measures.numerics import BITS
from ..entropic.keops import over_reference, over_target
from ..entropic.tiles import PAIRED_FLOOR, Tiles
from .problem import Loose, largest_product, resolved


class Kernel(Protocol):
    """``K_ij = b_j exp((g_j - |x_i - y_j|^2 / 2) / epsilon - logs_i)``."""

    logs: Tensor  # (b, n); they are known once the totals have been

    def fix(self, potential: Tensor, heat: Tensor) -> None:
        """Take ``g`` as ``(b, m)``, and epsilon as ``(b, 1)``."""

    def totals(self, scaling: Tensor) -> Tensor:
        """``sum_j K_ij scaling_j``, as ``(b, n)``."""

    def gathered(self, values: Tensor) -> Tensor:
        """``sum_i K_ij values_i``, from ``(b, k, n)`` to ``(b, k, m)``."""


def costs(reference: Tensor, target: Tensor) -> Tensor:
    """``|x - y|^2 / 2`` as ``(b, m, n)``, from differences, which are exact however far out."""
    axes = zip(reference.unbind(1), target.unbind(1), strict=True)
    gaps = (y[..., None] - x[:, None] for y, x in axes)
    return sum(map(torch.square, gaps), reference.new_zeros(())) / 2


class Dense(Tiles):
    """A :class:`Kernel` in plain torch."""

    def __init__(self, problem: Loose) -> None:
        dtype = problem.target.points.dtype
        super().__init__(problem.target, PAIRED_FLOOR[dtype])
        self.reference, self.logs = problem.reference, torch.empty_like(problem.target.weights)
        widest = resolved(problem.blur, problem.reach, dtype)
        self.by_products = dtype == torch.float32 or bool(largest_product(problem).max() <= widest)
        # A product of two points lacks these parts of their cost.
        sides = problem.target, problem.reference
        self.halves = [side.points.square().sum(1) * (self.by_products / 2) for side in sides]

    def fix(self, potential: Tensor, heat: Tensor) -> None:
        self.heat, (y, b) = heat, self.reference[:2]
        self.build(y / heat[..., None], (potential - self.halves[1]) / heat + b.log())

    def scores(self, part: slice) -> Tensor:
        if self.by_products:
            return super().scores(part)
        lengths = costs(self.reference.points, self.target.points[..., part])
        return (self.logits - lengths / self.heat[..., None]) * BITS

    def _compute(self) -> Iterator[tuple[slice, Tensor]]:
        for part in self.parts():
            shares, top, total = self._softmax(part)
            self.logs[:, part] = (top / BITS + total.log())[:, 0] - self.halves[0][
                :, part
            ] / self.heat
            yield part, shares

    def totals(self, scaling: Tensor) -> Tensor:
        return torch.cat([scaling[:, None] @ shares for _, shares in self], 2)[:, 0]

    def gathered(self, values: Tensor) -> Tensor:
        return torch.stack([values[..., part] @ shares.mT for part, shares in self]).sum(0)


class Lazy:
    """A :class:`Kernel` that is a symbolic formula."""

    def __init__(self, problem: Loose) -> None:
        self.target, self.reference = problem.target, problem.reference

    def fix(self, potential: Tensor, heat: Tensor) -> None:
        unit = (2 * heat[..., None]).rsqrt()
        x, y = over_target(self.target.points * unit), over_reference(self.reference.points * unit)
        logits = potential / heat + self.reference.weights.log()
        scores = over_reference(logits[:, None]) - x.sqdist(y)
        self.logs = scores.max(2)[..., 0]
        self.kernel = (scores - over_target(self.logs[:, None])).exp()

    def totals(self, scaling: Tensor) -> Tensor:
        return (self.kernel * over_reference(scaling[:, None])).sum(2)[..., 0]

    def gathered(self, values: Tensor) -> Tensor:
        return (self.kernel * over_target(values)).sum(1).mT
