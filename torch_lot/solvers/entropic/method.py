"""The entropic method, as the block loop sees it."""

from typing import ClassVar

import torch
from torch import Tensor

from ...errors import warn
from ...kernels.interface import Batch, Inputs, SavedState
from ...measures.blocks import Block
from ..method import Context, Gradients, Pair, Replay, Solved
from ..standardising import Standardised, standardise
from . import forward, gradients, replay
from .grids import placing, rows
from .precision import delicate, in_float64, problem_of
from .settling import settle
from .tiles import Tiles, maps_at

LIGHT = 0.1  # of the mean weight


class Entropic(Context):
    """Maps at a positive blur. The memo is the reference's potential."""

    differentiable: ClassVar[Inputs[bool]] = Inputs(True, True, True, True, True)
    memo_widths: ClassVar[tuple[int, int]] = 0, 1

    def shape(self, size: int, dim: int) -> tuple[int, ...]:
        return size, dim

    def footprint(self) -> int:
        return self.dtype.itemsize // 4

    def check(self, batch: Batch) -> None:
        """Any size will do: what does not fit in memory is streamed."""
        if not self.settings.blur:
            raise ValueError("A blur that is a tensor must be positive. For exact, pass blur=0.")

    def keeps_blanks(self, batch: Batch) -> bool:
        """They show the grid that an image's few lit pixels lie on."""
        return placing.may_suit(batch, self.settings)

    def prepare(self, block: Block) -> Standardised:
        return standardise(block.points, block.weights, self.dtype)

    def solve(self, pair: Pair, keep: bool) -> Solved:
        if (grid := rows.placed_reference(pair, self.settings)) is not None:
            maps, potentials, error, iterations = rows.solve(pair, grid, self.settings)
        else:
            maps, potentials, error, iterations = forward.solve(pair, self.settings)
        memo = SavedState(potentials[:, :0, None], potentials[..., None]) if keep else None
        return Solved(maps, error, iterations, memo)

    def plan(self, pair: Pair, memo: SavedState) -> Tensor:
        pair = pair if delicate(pair, self.settings) is None else in_float64(pair)
        problem = problem_of(pair, self.settings)
        tiles = Tiles.of_solution(problem, memo.reference[..., 0].to(problem.target.points.dtype))
        return torch.cat([shares for _, shares in tiles], 2).mT * tiles.target.weights[..., None]

    def pull_back(
        self, pair: Pair, memo: SavedState, slope: Tensor, wanted: Inputs[bool]
    ) -> Gradients:
        check_weights(pair, wanted)
        given = self.settings, memo.reference[..., 0], slope, wanted
        if (grid := rows.placed_reference(pair, self.settings, backward=True)) is not None:
            return rows.pull_back(pair, grid, *given)
        return gradients.pull_back(pair, *given)

    def replay_footprint(self, batch: Batch) -> int:
        size = batch.references.longest()
        replay.check_size(batch.targets.longest(), size)
        return 2 * size

    def replay(self, pair: Pair, memo: SavedState, order: int, involved: Inputs[bool]) -> Replay:
        check_weights(pair, involved)
        return replay.replay(pair, self.settings, memo.reference[..., 0], order, involved)


class Settled(Entropic):
    """The same, for when the reference's weights are differentiated.

    A feature is a map times the root of a weight, so that derivative magnifies the maps of light
    points, which the tolerance all but ignores. Those maps are settled here.
    """

    def solve(self, pair: Pair, keep: bool) -> Solved:
        solved, weights = super().solve(pair, True), pair.reference.standard.weights
        if solved.memo is None or weights.min() > LIGHT * weights.mean():
            return solved
        if rows.placed_reference(pair, self.settings) is not None:  # too large for Newton steps
            return solved
        pair = in_float64(pair)
        problem = problem_of(pair, self.settings)
        start = solved.memo.reference[..., 0].double()
        potentials, has_failed = settle(problem, start, 1, weak_links=True)
        if failure_count := int(has_failed.sum()):
            warn(
                f"In {failure_count} of {len(has_failed)} solves, Newton refinement of the maps of "
                "light reference points did not converge, so the gradient with respect to their "
                "weights is inexact. Raise the blur, or raise those weights."
            )
        maps = pair.target.standard.restore(maps_at(problem, potentials))
        memo = solved.memo._replace(reference=potentials[..., None])
        return solved._replace(values=maps, memo=memo if keep else None)


def check_weights(pair: Pair, wanted: Inputs[bool]) -> None:
    """Refuse a derivative by the reference's weights where one of them is zero."""
    if wanted.reference_weights and not pair.reference.standard.weights.all():
        raise ValueError(
            f"Reference {pair.number} has a point of weight 0, where the features, which hold the "
            "root of that weight, have no derivative. Make every weight positive, or detach them."
        )
