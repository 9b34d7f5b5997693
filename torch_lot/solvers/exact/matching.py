"""Warm starts: exact transport from fixed targets to a support that keeps moving."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.interface import Batch
from ...measures import Storage
from ...measures.numerics import normalise
from ..cost import lost_variance, plan_cost
from ..pairs import pairs, targets
from ..settings import Settings
from .method import Exact
from .plans import optimal_plan
from .sparse import SparsePlan


class Match(NamedTuple):
    """All that a plan's cost depends on, wherever the support goes next."""

    maps: Tensor  # (B, m, d)
    lost: Tensor  # (B,), the variance that they average away


class _Kept(Exact):
    """All its blocks are kept, so smaller ones would save no memory, and cost more calls."""

    def footprint(self) -> int:
        return 1


class Matcher:
    """Prepares its targets once, and starts each solve from the last one's tree.

    Args:
        storage: The targets, already checked.
        weights: ``(m,)``, the support's weights.
    """

    def __init__(self, storage: Storage, weights: Tensor) -> None:
        self.method, self.storage = _Kept(torch.float64, Settings(blur=0)), storage.detach()
        self.weights = normalise(weights[None])[0][0]
        batch = self._batch(self.weights.new_zeros(1, len(weights), storage.points.shape[-1]))
        self.method.check(batch)
        self.targets = [
            side._replace(standard=side.standard.weighty()) for side in targets(self.method, batch)
        ]
        self.plans: list[SparsePlan | None] = [None] * len(self.targets)

    def _batch(self, support: Tensor) -> Batch:
        supports = Storage(support.detach(), self.weights.expand(len(support), -1), None)
        return Batch(self.storage, supports, paired=len(support) > 1)

    def match(self, support: Tensor, nearby: bool = True) -> Match:
        """Transport to one support ``(1, m, d)``, or one for each target ``(B, m, d)``.

        ``nearby`` says that the support is close enough to the last for its trees to help.
        """
        maps = self.weights.new_empty(self.storage.rows(), *support.shape[1:])
        lost = maps.new_empty(len(maps))
        for k, pair in enumerate(pairs(self.method, self._batch(support), True, self.targets)):
            target, rows = pair.target.standard, pair.target.block.rows
            plan = optimal_plan(target, pair.reference.standard, self.plans[k] if nearby else None)
            self.plans[k], standard = plan, plan.maps(target.points, len(self.weights))
            maps[rows] = target.restore(standard)
            share = lost_variance(target.variance, standard, self.weights).clamp_min(0)
            lost[rows] = share * target.scale.view(-1).square()
        return Match(maps, lost)

    def cost(self, match: Match, support: Tensor) -> Tensor:
        """The cost ``(B,)`` of the matched plans at a support, differentiable in that support."""
        return plan_cost(match.maps, support, self.weights, match.lost)
