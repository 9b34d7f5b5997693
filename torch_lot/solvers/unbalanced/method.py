"""The unbalanced method, as the block loop sees it."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from ...kernels.interface import Batch, Inputs, SavedState
from ...measures.blocks import Block
from ...measures.numerics import or_one
from ..entropic import backends
from ..entropic.method import check_weights
from ..entropic.problem import Solution
from ..entropic.replay import check_size
from ..method import Context, Gradients, Pair, Replay, Solved, lazily
from ..settings import check_reach
from ..standardising import Standardised, standardise
from . import adjoint, ascent, replay
from .kernels import Dense
from .problem import Loose, largest_product, problem_of, resolved


class Unbalanced(Context):
    """Its parameter is the reach. The memo is the reference's potential."""

    differentiable: ClassVar[Inputs[bool]] = Inputs(True, True, True, True, True)
    memo_widths: ClassVar[tuple[int, int]] = 0, 1

    def shape(self, size: int, dim: int) -> tuple[int, ...]:
        return size, dim + 1

    def footprint(self) -> int:
        return 4

    def check(self, batch: Batch) -> None:
        """Any size will do."""
        check_reach(self.parameter, self.settings.blur)

    def prepare(self, block: Block) -> Standardised:
        return standardise(block.points, block.weights, torch.float64)

    def _problem(self, pair: Pair) -> Loose:
        return problem_of(pair, self.settings, self.parameter)

    def solve(self, pair: Pair, keep: bool) -> Solved:
        problem = self._problem(pair)
        if pair.target.block.points.is_cpu and backends.is_compiled(self.settings.backend):
            found = self._compiled_in_float64(pair, problem)
        else:
            found = ascent.solve(self.settings.backend, self._in_own_precision(problem))
        memo = (
            SavedState(found.potentials[:, :0, None], found.potentials[..., None]) if keep else None
        )
        error = found.error.masked_fill(problem.unsolvable, 0)
        return Solved(found.maps, error, found.iterations * ~problem.unsolvable, memo)

    def _in_own_precision(self, problem: Loose) -> Loose:
        """Unless some row needs float64."""
        if largest_product(problem).max() > resolved(problem.blur, problem.reach, self.dtype):
            return problem
        target, reference = (
            side._replace(points=side.points.to(self.dtype), weights=side.weights.to(self.dtype))
            for side in (problem.target, problem.reference)
        )
        sizes = {name: getattr(target, name).to(self.dtype) for name in ("variance", "extent")}
        return replace(problem, target=target._replace(**sizes), reference=reference)

    def _compiled_in_float64(self, pair: Pair, problem: Loose) -> Solution:
        """Retry the failed rows with the float64 kernel, and then with the torch solver."""
        found, done = lazily(".cpu.direct", __package__).solve_in_float64(self, pair)
        if len(rows := (~done).nonzero()[:, 0]):
            for field, values in zip(found, ascent.solve("auto", problem.rows(rows)), strict=True):
                field[rows] = values
        return found

    def plan(self, pair: Pair, memo: SavedState) -> Tensor:
        """Its columns have exactly the masses that the values do."""
        problem, potentials = self._problem(pair), memo.reference[..., 0]
        heat, kernel = torch.full_like(potentials[:, :1], problem.epsilon), Dense(problem)
        terrain = ascent.Tilted(problem, kernel, potentials, heat)
        received = terrain.marginal(torch.zeros_like(potentials))
        plan = torch.cat([shares for _, shares in kernel], 2).mT * terrain.flows[..., None]
        return plan * (terrain.mass() * terrain.weights / or_one(received))[:, None]

    def pull_back(
        self, pair: Pair, memo: SavedState, slope: Tensor, wanted: Inputs[bool]
    ) -> Gradients:
        check_weights(pair, wanted)
        given = pair.target.standard.weights, memo.reference[..., 0], slope.double(), wanted
        return adjoint.pull_back(self._problem(pair), *given)

    def replay_footprint(self, batch: Batch) -> int:
        size = batch.references.longest()
        check_size(batch.targets.longest(), size)
        return (2 + batch.targets.points.shape[-1]) * size

    def replay(self, pair: Pair, memo: SavedState, order: int, involved: Inputs[bool]) -> Replay:
        check_weights(pair, involved)
        return replay.replay(self._problem(pair), memo.reference[..., 0], order)
