"""``S(a, b) = OT(a, b) - OT(a, a) / 2 - OT(b, b) / 2``, as a method whose values are numbers.

Each term is the greatest value of a function of potentials, so its derivatives need no adjoint:
they are those of that function, at fixed potentials.
"""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ...kernels.interface import Batch, Inputs, SavedState
from ...measures.blocks import Block
from ...measures.numerics import through_normalising
from ..method import Context, Gradients, Pair, Replay, Solved
from ..standardising import Standardised, standardise
from .clouds import Clouds
from .grids import Grids, lattice_of
from .space import Space

NEAR = 0.1  # the error, at the reference's own potential, below which a solve starts from that
FINER = 0.03  # times tol, for such rows: their gradients are small differences
OWN = (
    1.5e-3  # times tol, for their sides' transport to themselves, which those differences are from
)
STALLED = 0.9  # of the last error; if a step leaves more, only rounding is left


class _Answered(NamedTuple):
    """A side's potential, and Sinkhorn's answer there to the other side's.

    A weightless point's may be endless, so sums pass over NaN.
    """

    potential: Tensor
    answer: Tensor

    def error(self, weights: Tensor) -> Tensor:
        """Of that side's marginal, to the first order."""
        return (self.answer - self.potential).abs_().mul_(weights).nansum(1)

    def value(self, weights: Tensor) -> Tensor:
        """The side's part of the cost. The mean of the two leaves an error of the second order."""
        return (self.answer + self.potential).mul_(weights).nansum(1) / 2


def _stored(potential: Tensor, own: Tensor, weights: Tensor) -> Tensor:
    return torch.stack([potential, own], 2).where(weights[..., None] > 0, 0)


def _own_potential(space: Space, side: int, tol: Tensor | float, start: Tensor | None) -> _Answered:
    """That of a side's transport to itself.

    Going two thirds of the way to each answer takes two thirds off the error, at any blur.
    """
    weights = space.weights[side]
    potential = (
        space.answer(side, side, torch.zeros_like(weights))[0] / 2 if start is None else start
    )
    last = torch.full_like(weights[:, 0], torch.inf)
    while True:
        found = _Answered(potential, space.answer(side, side, potential)[0])
        error = found.error(weights)
        if not (going := (error > tol) & (error < STALLED * last)).any():
            return found
        potential, last = potential.lerp(found.answer, going[:, None].double() * (2 / 3)), error


def _from_own(space: Space, own: list[_Answered]) -> tuple[_Answered, _Answered, Tensor]:
    """Each side's own potential, answered from the other's; and the error ``(b,)`` of that."""
    f = _Answered(own[0].potential, space.answer(0, 1, own[1].potential)[0])
    g = _Answered(own[1].potential.clone(), space.answer(1, 0, own[0].potential)[0])
    return f, g, f.error(space.weights[0]) + g.error(space.weights[1])


class Divergence(Context):
    """Its parameter is the blur, in the data's units. The memo is two potentials on each side."""

    differentiable: ClassVar[Inputs[bool]] = Inputs(True, True, True, True, False)
    memo_widths: ClassVar[tuple[int, int]] = 2, 2  # towards the other side, and towards its own

    def shape(self, size: int, dim: int) -> tuple[int, ...]:
        return ()

    def footprint(self) -> int:
        return 4

    def check(self, batch: Batch) -> None:
        """Any size will do."""

    def keeps_blanks(self, batch: Batch) -> bool:
        grids = (lattice_of(side.points) is not None for side in batch[:2])
        return self.settings.backend == "auto" and all(grids)

    def prepare(self, block: Block) -> Standardised:
        return standardise(block.points, block.weights, torch.float64)

    def _space(self, pair: Pair) -> Space:
        """A row's potentials are in its space's terms, so both passes must choose alike."""
        shared = [side.block.points for side in pair[:2] if side.block.shared]
        lattices = [lattice for points in shared if (lattice := lattice_of(points)) is not None]
        if len(lattices) == 2 and self.settings.backend == "auto":
            return Grids(pair, lattices, self.parameter, self.dtype)
        return Clouds(pair, self.parameter, self.dtype, self.settings)

    def solve(self, pair: Pair, keep: bool) -> Solved:
        """Between equal measures their own potentials are the solution, and so cancel exactly."""
        space, tol = self._space(pair), self.settings.tol
        own = [_own_potential(space, side, tol / 2, None) for side in (0, 1)]
        f, g, error = _from_own(space, own)
        if (near := error < NEAR).any():
            goals = torch.where(near, OWN * tol, torch.inf)
            own = [_own_potential(space, side, goals, own[side].potential) for side in (0, 1)]
            f, g, error = _from_own(space, own)
        (own_f, own_g), (a, b) = own, space.weights
        own_error = own_f.error(a) + own_g.error(b)
        unsolved = ~(error <= own_error)
        iterations = torch.zeros_like(error, dtype=torch.int64)
        for marks, warm in ((unsolved & near, True), (unsolved & ~near, False)):
            if len(rows := marks.nonzero()[:, 0]):
                start, goal = (g.potential[rows], FINER * tol) if warm else (None, tol)
                potential, left, count = space.solve(rows, start, goal, self.settings.max_iter)
                g.potential[rows], error[rows], iterations[rows] = potential, left.double(), count
        if unsolved.any():
            answer = space.answer(0, 1, g.potential)[0]
            f = _Answered(answer.where(unsolved[:, None], f.potential), answer)
            g = g._replace(answer=space.answer(1, 0, f.potential)[0])
        value = (f.value(a) - own_f.value(a)) + (g.value(b) - own_g.value(b))
        value = (value.clamp_min(0) + space.gap.square().sum((1, 2)) / 2) * self.parameter**2
        memo = SavedState(
            _stored(f.potential, own_f.potential, a), _stored(g.potential, own_g.potential, b)
        )
        return Solved(value, error.maximum(own_error), iterations, memo if keep else None)

    def _settled(self, space: Space, memo: SavedState) -> tuple[SavedState, Tensor]:
        """For gradients by weights, which are the potentials themselves; and who fell short."""
        (f, own_f), (g, own_g) = (each.unbind(2) for each in memo)
        unequal = (f != own_f).any(1)
        if not len(rows := unequal.nonzero()[:, 0]):
            return memo, unequal
        settled, short = space.settle(rows, g[rows], own_g[rows], self.settings)
        g = g.index_copy(0, rows, settled)
        f = f.index_copy(0, rows, space.answer(0, 1, g)[0][rows])
        memo = SavedState(_stored(f, own_f, space.weights[0]), _stored(g, own_g, space.weights[1]))
        return memo, unequal.index_copy(0, rows, short)

    def plan(self, pair: Pair, memo: SavedState) -> Tensor:
        raise ValueError("A divergence has no one plan.")

    def pull_back(
        self, pair: Pair, memo: SavedState, slope: Tensor, wanted: Inputs[bool]
    ) -> Gradients:
        space, slope, blur = self._space(pair), slope.double()[:, None], self.parameter
        weighed = wanted.weights or wanted.reference_weights
        memo, short = self._settled(space, memo) if weighed else (memo, None)
        found: list[Tensor | None] = [None] * len(wanted)
        for side, given in enumerate((pair.target, pair.reference)):
            moves, weighs = wanted[2 * side : 2 * side + 2]
            if not (moves or weighs):
                continue
            other, towards = space.answer(side, 1 - side, memo[1 - side][..., 0], moves)
            own, inwards = space.answer(side, side, memo[side][..., 1], moves)
            weights, gap = space.weights[side], space.gap * (1 - 2 * side)
            if moves:
                found[2 * side] = (inwards - towards + gap).mT * (weights * slope * blur)[..., None]
            if weighs:
                gains = (other - own + (gap * space.points[side]).sum(1)) * slope * blur**2
                found[2 * side + 1] = through_normalising(gains, weights, given.standard.mass)
        return Gradients(Inputs._make(found), short)

    def replay_footprint(self, batch: Batch) -> int:
        return 0

    def replay(self, pair: Pair, memo: SavedState, order: int, involved: Inputs[bool]) -> Replay:
        """A linear function serves forward mode."""
        if order > 1:
            raise RuntimeError("sinkhorn_divergence has only first derivatives.")
        slopes = self.pull_back(pair, memo, memo.target.new_ones(len(memo.target)), involved).inputs

        def values(inputs: Inputs[Tensor]) -> Tensor:
            both = zip(inputs, slopes, strict=True)
            return torch.stack([(x * s).flatten(1).sum(1) for x, s in both if s is not None]).sum(0)

        return Replay(values)
