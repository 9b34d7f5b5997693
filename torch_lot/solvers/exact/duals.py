"""The potentials of an exact plan, which are the distance's derivatives by the weights.

A plan's arcs, with some that carry nothing, make a tree. Along each arc the two potentials sum to
its squared length, which settles them all but for a constant.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.interface import SavedState
from ..method import Pair
from .sparse import SparsePlan, take

TILE = 2**20  # squared distances that are held at a time


def links(plan: SparsePlan, pair: Pair) -> SavedState:
    """One more than the place of each point's parent, before any were dropped; or else 0."""
    assert plan.roots is not None
    blocks = pair.target.block, pair.reference.block
    count, rows = blocks[0].weights.shape[1], len(plan.flows)
    weighty = [(block.weights != 0).expand(rows, -1) for block in blocks]
    partners, sides = (plan.references[:, :count], plan.targets[:, count:]), []
    for own, roots in enumerate(plan.roots.tensor_split([count], 1)):
        columns = blocks[1 - own].columns
        places = partners[own] if columns is None else columns.gather(1, partners[own])
        linked = ~roots & weighty[own] & weighty[1 - own].gather(1, partners[own])
        sides.append(((places + 1) * linked).double()[..., None])
    return SavedState(*sides)


class Forest(NamedTuple):
    """The parents ``(b, n + m)`` of the target's points, and then of the reference's."""

    parents: Tensor  # a root is its own
    count: int  # type: ignore[assignment]  # of the target's points

    @classmethod
    def recall(cls, memo: SavedState, pair: Pair) -> "Forest":
        """From :func:`links` in the memo's last column.

        A weightless point hangs from where its first grain of mass would go.
        """
        count, stored = memo.target.shape[1], torch.cat([x[..., -1] for x in memo], 1).long()
        nodes = torch.arange(stored.shape[1], device=stored.device)
        forest = cls((stored - 1 + count * (nodes < count)).where(stored > 0, nodes), count)
        blocks = pair.target.block, pair.reference.block
        points = [block.points.double().expand(len(stored), -1, -1) for block in blocks]
        blank = [(block.weights == 0).expand(len(stored), -1) for block in blocks]
        for row in torch.cat(blank, 1).any(1).nonzero()[:, 0].tolist():
            own = cls(forest.parents[row, None], count)
            potentials = own.potentials(*(x[row, None] for x in points))
            for side, (start, other_start) in enumerate(((0, count), (count, 0))):
                places, others = blank[side][row].nonzero()[:, 0], ~blank[1 - side][row]
                found = _cheapest(
                    points[side][row, places],
                    points[1 - side][row, others],
                    potentials[1 - side][0, others],
                )
                own.parents[0, start + places] = other_start + others.nonzero()[found, 0]
        return forest

    def potentials(self, points: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """``(b, n)`` and ``(b, m)``, from ``(b, n, d)`` and ``(b, m, d)``, for autograd to follow.

        Each is an alternating sum along the way to the root. Every round doubles the way covered.
        """
        joined, parents = torch.cat([points, reference], 1).mT, self.parents
        signs = 1 - 2 * (torch.arange(parents.shape[1], device=parents.device) >= self.count)
        sums = (joined - take(joined, parents)).square().sum(1) * signs
        for _ in range(parents.shape[1].bit_length()):
            sums, parents = sums + sums.gather(1, parents), parents.gather(1, parents)
        return sums[:, : self.count], -sums[:, self.count :]


def _cheapest(points: Tensor, others: Tensor, potentials: Tensor) -> Tensor:
    """For each point, the place of the other whose squared distance, less potential, is least."""
    centred = others - others[:1]
    tolls = centred.square().sum(1) - potentials
    parts = (points - others[:1]).split(max(TILE // len(others), 1))
    return torch.cat([torch.addmm(tolls, part, centred.T, alpha=-2).argmin(1) for part in parts])
