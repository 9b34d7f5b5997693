"""The exact method (``blur=0``), as the block loop sees it."""

from functools import lru_cache
from typing import ClassVar

import torch
from numpy import ndarray
from torch import Tensor

from ...kernels.interface import Batch, Inputs, SavedState
from ...measures.blocks import Block
from ..method import Context, Gradients, Pair, Replay, Solved
from ..standardising import Standardised, standardise
from . import quantile
from .plans import optimal_plan
from .sparse import SparsePlan

SIZE_LIMIT = 2**29  # points with weight in a target, times those in its reference
NUDGE = 1e-9  # far above the simplex's rounding error, far below any real difference in cost


@lru_cache(maxsize=8)
def nudge(dim: int, size: int) -> ndarray:
    """A fixed, tiny step ``(m, d)`` for each reference point."""
    generator = torch.Generator().manual_seed(0)
    steps = torch.randn(dim, size, generator=generator, dtype=torch.float64, device="cpu")
    return (NUDGE * steps).T.contiguous().numpy()


def _nudged(reference: Standardised) -> Standardised:
    """Move the reference a fixed little way, so that a target's place and order decide no tie."""
    points = reference.points
    steps = torch.from_numpy(nudge(*points.shape[1:])).T
    return reference._replace(points=points + steps.to(points.device))


class Exact(Context):
    """Maps of exact plans, found in float64. The memo is the plan."""

    differentiable: ClassVar[Inputs[bool]] = Inputs(True, False, False, False, False)
    memo_widths: ClassVar[tuple[int, int]] = 2, 2

    def shape(self, size: int, dim: int) -> tuple[int, ...]:
        return size, dim

    def footprint(self) -> int:
        return 4  # the plan lies beside the points

    def check(self, batch: Batch) -> None:
        """Refuse a problem that would keep the simplex busy for many minutes."""
        targets, references = batch.targets, batch.references
        stored = targets.weights.shape[-1] * references.weights.shape[-1]
        if targets.points.shape[-1] == 1 or stored <= SIZE_LIMIT or targets.rows() == 0:
            return
        counts, sizes = targets.counts(), references.counts()
        sizes = sizes if batch.paired else sizes.max().expand_as(counts)
        row = (counts * sizes).argmax()
        if counts[row] * sizes[row] > SIZE_LIMIT:
            raise ValueError(
                f"Exact transport (blur=0) between {counts[row]:,} and {sizes[row]:,} points is "
                f"past the limit of {SIZE_LIMIT:,} pairs. Use fewer points, or a positive blur; "
                "for a distance, that is sinkhorn_divergence."
            )

    def prepare(self, block: Block) -> Standardised:
        return standardise(block.points, block.weights, torch.float64)

    def solve(self, pair: Pair, keep: bool) -> Solved:
        target, reference = pair.target.standard, _nudged(pair.reference.standard)
        size, on_line = reference.weights.shape[1], target.points.shape[1] == 1
        if on_line and not keep and target.outliers is None:  # the plan need not be listed
            return self._solved(target.restore(quantile.maps(target, reference)), None)
        plan = optimal_plan(target, reference)
        maps = plan.maps(target.points, size)
        if on_line:  # the same bits as above, unless an outlier would swamp that running sum
            maps = maps.where(
                target.has_outliers()[:, None, None], quantile.maps(target, reference)
            )
        return self._solved(target.restore(maps), plan.memo(pair) if keep else None)

    def plan(self, pair: Pair, memo: SavedState) -> Tensor:
        return SparsePlan.recall(memo).dense(memo.target.shape[1], memo.reference.shape[1])

    def pull_back(
        self, pair: Pair, memo: SavedState, slope: Tensor, wanted: Inputs[bool]
    ) -> Gradients:
        points = SparsePlan.recall(memo).pull_back(slope, memo.target.shape[1])
        return Gradients(Inputs(points.mT, None, None, None, None))

    def replay_footprint(self, batch: Batch) -> int:
        return 0

    def replay(self, pair: Pair, memo: SavedState, order: int, involved: Inputs[bool]) -> Replay:
        plan, size = SparsePlan.recall(memo), memo.reference.shape[1]
        return Replay(lambda inputs: plan.maps(inputs.points.mT, size))

    @staticmethod
    def _solved(values: Tensor, memo: SavedState | None) -> Solved:
        """An exact solve has no error and no iterations to report."""
        zeros = values.new_zeros(len(values))
        return Solved(values, zeros, zeros.long(), memo)
