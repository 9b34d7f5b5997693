"""The sliced method, in torch for any device. Its reference's points are the directions."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.interface import Batch, Inputs, SavedState
from ...measures.blocks import Block
from ...measures.numerics import normalise, through_normalising
from ..exact import quantile
from ..method import Context, Gradients, Pair, Replay, Solved
from ..standardising import Standardised, standardise

GROUP = {"cpu": 2**18}  # projections that are sorted at a time
DEVICE_GROUP = 2**24


class _Sorted(NamedTuple):
    """Projections ``(b, slices, n)`` in rising order."""

    order: Tensor
    x: Tensor
    weights: Tensor
    levels: Tensor
    ends: Tensor  # (quantiles + 1,), of the shares
    places: Tensor  # (b, slices, quantiles + 1), of the points that hold those ends

    @classmethod
    def of(cls, points: Tensor, weights: Tensor, directions: Tensor, count: int) -> "_Sorted":
        """From points ``(b or 1, n, d)``, normalised weights and directions ``(b or 1, s, d)``."""
        x = directions.double() @ points.double().mT
        order = quantile.order_of(x)  # just once, if the rows share their points
        shape = len(weights), *order.shape[1:]
        x, order = x.gather(2, order).expand(shape), order.expand(shape)
        weights = weights[:, None].expand(shape).gather(2, order)
        ends = torch.arange(count + 1, dtype=x.dtype, device=x.device) / count
        places = quantile.holders(levels := quantile.levels_of(weights), ends)
        places[..., -1] = shape[2] - 1  # a weightless point at the top would join the last share
        return cls(order, x, weights, levels, ends, places)

    def means(self) -> Tensor:
        """The integral runs outwards from the median, so no offset or far point swamps it."""
        middle = quantile.holders(self.levels, self.ends.new_full((1,), 0.5))
        x = self.x - (median := self.x.detach().gather(2, middle))
        moments, above = self.weights * x, x > 0
        below = moments.where(~above, 0).flip(2).cumsum(2).flip(2)
        integral = moments.where(above, 0).cumsum(2) - pad(below, (-1, 1))
        means = quantile.share_means(x, integral, self.levels, self.ends, self.places) + median
        return means * self.levels[..., -1:].detach()  # none, for an empty row

    def pull_back(self, slope: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the projections and of the weights, in the points' own order.

        A point feels the slopes of the shares that it spans. Mass that moves across a gap between
        neighbours feels the slope of the share that the gap is in.
        """
        count = slope.shape[2]
        shares = self.levels * count
        own = shares.nan_to_num().long().clamp_(0, count - 1)
        slopes, before = slope.gather(2, own), pad(slope.cumsum(2), (1, -1)).gather(2, own)
        by_x = pad(before + slopes * (shares - own), (1, 0)).diff()
        by_weight = pad((slopes[..., :-1] * self.x.diff()).cumsum(2), (1, 0)) * count
        return by_x.scatter(2, self.order, by_x), by_weight.scatter(2, self.order, by_weight)


class Sliced(Context):
    """Each projection's mean over equal shares, over the root of their number in all slices.

    Its parameter is the number of shares. It keeps no memo: the order would outweigh the input.
    """

    differentiable: ClassVar[Inputs[bool]] = Inputs(True, True, True, False, False)
    memo_widths: ClassVar[tuple[int, int]] = 0, 0

    @property
    def quantiles(self) -> int:
        """The number of shares."""
        return int(self.parameter)

    def unit(self, slices: int) -> float:
        """The factor on every mean."""
        return (slices * self.quantiles) ** -0.5

    def shape(self, size: int, dim: int) -> tuple[int, ...]:
        return size, self.quantiles

    def footprint(self) -> int:
        return 4

    def check(self, batch: Batch) -> None:
        if not batch.references.points.sum().isfinite():
            raise ValueError("A direction is zero, or is not finite (NaN or inf).")

    def keeps_blanks(self, batch: Batch) -> bool:
        return True  # so that they share one order

    def prepare(self, block: Block) -> Standardised:
        return standardise(block.points, block.weights, torch.float64)

    def _groups(self, pair: Pair) -> Iterator[tuple[slice, _Sorted]]:
        """A few slices at a time."""
        points, weights = pair.target.block.points.double(), pair.target.standard.weights
        directions = pair.reference.block.points
        length = max(GROUP.get(points.device.type, DEVICE_GROUP) // weights.numel(), 1)
        for start in range(0, directions.shape[1], length):
            own = slice(start, start + length)
            yield own, _Sorted.of(points, weights, directions[:, own], self.quantiles)

    def solve(self, pair: Pair, keep: bool) -> Solved:
        means = torch.cat([group.means() for _, group in self._groups(pair)], 1)
        zeros = means.new_zeros(len(means))
        return Solved(means * self.unit(means.shape[1]), zeros, zeros.long(), None)

    def plan(self, pair: Pair, memo: SavedState) -> Tensor:
        raise ValueError("Sliced transport has no one plan.")

    def pull_back(
        self, pair: Pair, memo: SavedState, slope: Tensor, wanted: Inputs[bool]
    ) -> Gradients:
        target, points = pair.target.standard, pair.target.block.points.double()
        directions, slope = pair.reference.block.points.double(), slope.double()
        by_point = points.new_zeros(len(slope), *points.shape[1:]) if wanted.points else None
        by_weight = torch.zeros_like(target.weights)
        by_direction = points.new_empty(len(slope), *directions.shape[1:])
        for own, group in self._groups(pair):
            pulls, gains = group.pull_back(slope[:, own] * self.unit(slope.shape[1]))
            by_weight += gains.sum(1)
            by_direction[:, own] = pulls @ points
            if by_point is not None:
                by_point += pulls.mT @ directions[:, own]
        by_weight = through_normalising(by_weight, target.weights, target.mass)
        return Gradients(Inputs(by_point, by_weight, by_direction, None, None))

    def replay_footprint(self, batch: Batch) -> int:
        return 16 * batch.references.points.shape[1]

    def replay(self, pair: Pair, memo: SavedState, order: int, involved: Inputs[bool]) -> Replay:
        def values(inputs: Inputs[Tensor]) -> Tensor:
            weights, directions = normalise(inputs.weights)[0], inputs.reference_points
            found = _Sorted.of(inputs.points, weights, directions, self.quantiles)
            return found.means() * self.unit(directions.shape[1])

        return Replay(values)
