"""An exact plan, as the few arcs that carry its mass."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.interface import SavedState
from ...measures.numerics import or_one
from ..method import Pair


class SparsePlan(NamedTuple):
    """One arc for each point, to a partner on the other side. Unused ones have no flow.

    The targets' ``n`` arcs come first, then the reference's ``m``. Shifting or scaling either
    side does not change the plan.
    """

    targets: Tensor  # (b, n + m): each arc's target point
    references: Tensor  # (b, n + m): each arc's reference point
    flows: Tensor  # (b, n + m), float64
    roots: Tensor | None = None  # (b, n + m): the points whose arcs are no part of the tree
    parents: Tensor | None = None  # the simplex's tree, for the next solve to start from

    @classmethod
    def of_partners(cls, of_targets: Tensor, of_references: Tensor, flows: Tensor) -> "SparsePlan":
        """From the partners of the target's points ``(b, n)`` and the reference's ``(b, m)``."""
        own_targets, own_references = (
            torch.arange(each.shape[1], device=each.device).expand_as(each)
            for each in (of_targets, of_references)
        )
        targets = torch.cat([own_targets, of_references], 1)
        return cls(targets, torch.cat([of_targets, own_references], 1), flows)

    @classmethod
    def recall(cls, memo: SavedState) -> "SparsePlan":
        """The plan that :meth:`memo` stored."""
        flows = torch.cat([memo.target[..., 1], memo.reference[..., 1]], 1)
        return cls.of_partners(memo.target[..., 0].long(), memo.reference[..., 0].long(), flows)

    def memo(self, pair: Pair) -> SavedState:
        """Each point's partner, by its place before any were dropped, and their flow."""
        target, reference = pair.target.block, pair.reference.block
        count, sides = target.weights.shape[1], []
        for partners, flows, columns in (
            (self.references[:, :count], self.flows[:, :count], reference.columns),
            (self.targets[:, count:], self.flows[:, count:], target.columns),
        ):
            places = partners if columns is None else columns.gather(1, partners)
            sides.append(torch.stack([places * flows.sign(), flows], 2))
        return SavedState(*sides)

    def swapped(self, count: int) -> "SparsePlan":
        """The plan with the roles exchanged, so that the ``count`` reference points are targets."""
        assert self.roots is not None
        fields = self.references, self.targets, self.flows, self.roots
        return SparsePlan._make([*(field.roll(count, 1) for field in fields), None])

    def cleaned(self, weights: Tensor, reference_weights: Tensor, rows: Tensor) -> "SparsePlan":
        """Without the flows of some rows ``(b,)`` that are just the rounding of the weights.

        On an arc to a far point, even those would outweigh all the rest.
        """
        ends = (
            take(weights[:, None], self.targets),
            take(reference_weights[:, None], self.references),
        )
        noise = (1e-6 * torch.minimum(*ends)[:, 0]).clamp_max_(1e-15) * rows[:, None]
        return self._replace(flows=self.flows * (self.flows > noise))

    def maps(self, points: Tensor, size: int) -> Tensor:
        """The barycentric maps ``(b, size, d)`` into the target's points ``(b, d, n)``."""
        moved = take(points, self.targets).mul_(self.flows[:, None])
        return (add_up(moved, self.references, size) / self._received(size)).mT

    def pull_back(self, gradient: Tensor, count: int) -> Tensor:
        """The transpose of :meth:`maps`: from ``(b, m, d)`` to ``(b, d, count)``."""
        slopes = gradient.mT / self._received(gradient.shape[1])
        return add_up(take(slopes, self.references) * self.flows[:, None], self.targets, count)

    def gaps(self, points: Tensor, reference: Tensor) -> Tensor:
        """``x - y`` along each arc that has flow, from ``(b, d, n)`` and ``(b, d, m)``."""
        gaps = take(points, self.targets) - take(reference, self.references)
        return gaps * self.flows[:, None].sign()

    def cost(self, points: Tensor, reference: Tensor) -> Tensor:
        """The mean squared length ``(b,)`` of the arcs."""
        return (self.gaps(points, reference).square().sum(1) * self.flows).sum(1)

    def dense(self, count: int, size: int) -> Tensor:
        """The plan as ``(b, n, m)``."""
        entries = add_up(self.flows[:, None], self.targets * size + self.references, count * size)
        return entries.view(-1, count, size)

    def _received(self, size: int) -> Tensor:
        return or_one(add_up(self.flows[:, None], self.references, size))


def take(values: Tensor, index: Tensor) -> Tensor:
    """The values ``(b, d, points)`` at one end of each arc, as ``(b, d, arcs)``."""
    values = values.expand(len(index), -1, -1)
    return values.gather(2, index[:, None].expand(-1, values.shape[1], -1))


def add_up(values: Tensor, index: Tensor, length: int) -> Tensor:
    """The transpose of :func:`take`."""
    sums = values.new_zeros(*values.shape[:2], length)
    return sums.scatter_add_(2, index[:, None].expand_as(values), values)
