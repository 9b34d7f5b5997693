"""The exact Wasserstein distance, as a method whose values are single numbers."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...kernels.interface import Inputs, SavedState
from ...measures.numerics import normalise, through_normalising
from ..method import Gradients, Pair, Replay, Solved
from ..standardising import Standardised, standardise
from . import duals
from .method import Exact
from .plans import optimal_plan
from .sparse import SparsePlan, add_up

RESOLUTION = 1e-9  # of the spans' product; for a cost below it, the scores' rounding could matter
ROUNDS = 4


def _points(pair: Pair) -> tuple[Tensor, Tensor]:
    return pair.target.block.points.double().mT, pair.reference.block.points.double().mT


def _plan(target: Standardised, reference: Standardised) -> SparsePlan:
    """A pivot's cost grows with the reference, so the smaller side plays that part."""
    count = target.weights.shape[1]
    if count >= reference.weights.shape[1] or len(reference.weights) < len(target.weights):
        return optimal_plan(target, reference)
    return optimal_plan(reference, target).swapped(count)


def _closed_up(points: Sequence[Tensor], widest: Tensor) -> Sequence[Tensor]:
    """Both sides' points ``(b, d, n)``, with each empty stretch of an axis cut to ``widest``."""
    joined = torch.cat([side.expand(len(widest), -1, -1) for side in points], 2)
    ordered, order = joined.sort(2)
    moved = ordered.diff(prepend=ordered[..., :1]).minimum(widest[:, None, None]).cumsum(2)
    return joined.scatter(2, order, moved).split([side.shape[2] for side in points], 2)


def _refined(
    plan: SparsePlan, points: Sequence[Tensor], weights: Sequence[Tensor], rows: Tensor
) -> tuple[SparsePlan, Tensor]:
    """Improve the rows ``(b,)`` whose arcs are so short, beside their spans, that scores hid them.

    Closing up the voids that no arc crosses makes no distance longer, and keeps those of the arcs.
    So the optimum is the same, and scores are small enough to find it.
    """
    weights = [each.expand(len(rows), -1) for each in weights]
    plan = plan.cleaned(weights[0], weights[1], rows)
    cost = plan.cost(*points)
    for _ in range(ROUNDS):
        longest = plan.gaps(*points).abs().amax((1, 2))
        closed = zip(_closed_up(points, 100 * longest), weights, strict=True)
        other = _plan(*(standardise(x.mT, a, torch.float64) for x, a in closed))
        other = other.cleaned(weights[0], weights[1], rows)
        rows = rows & ((other_cost := other.cost(*points)) < cost)
        if not rows.any():
            break
        fields: Any = zip(other[:4], plan[:4], strict=True)
        plan = SparsePlan._make([*(new.where(rows[:, None], old) for new, old in fields), None])
        cost = other_cost.where(rows, cost)
    return plan, cost


class Distance(Exact):
    """W2 squared, summed over the plan's arcs in the data's own units, so that nothing cancels."""

    differentiable: ClassVar[Inputs[bool]] = Inputs(True, True, True, True, False)
    memo_widths: ClassVar[tuple[int, int]] = 3, 3  # the plan, and its tree

    def shape(self, size: int, dim: int) -> tuple[int, ...]:
        return ()

    def solve(self, pair: Pair, keep: bool) -> Solved:
        target, reference = pair.target.standard, pair.reference.standard
        plan, points = _plan(target, reference), _points(pair)
        cost = plan.cost(*points)
        spans = (target.extent * target.scale.view(-1)) * (
            reference.extent * reference.scale.view(-1)
        )
        if (unresolved := (cost < RESOLUTION * spans) & (cost > 0)).any():
            plan, cost = _refined(plan, points, (target.weights, reference.weights), unresolved)
        if not keep:
            return self._solved(cost, None)
        both = zip(plan.memo(pair), duals.links(plan, pair), strict=True)
        return self._solved(cost, SavedState._make(torch.cat(each, 2) for each in both))

    def pull_back(
        self, pair: Pair, memo: SavedState, slope: Tensor, wanted: Inputs[bool]
    ) -> Gradients:
        plan = SparsePlan.recall(memo)
        pulls = plan.gaps(*_points(pair)) * (2 * slope[:, None] * plan.flows)[:, None]
        points = add_up(pulls, plan.targets, memo.target.shape[1])
        reference = add_up(-pulls, plan.references, memo.reference.shape[1])
        weights: list[Tensor | None] = [None, None]
        if wanted.weights or wanted.reference_weights:
            sides = pair.target, pair.reference
            given = (side.block.points.double().expand(len(slope), -1, -1) for side in sides)
            potentials = duals.Forest.recall(memo, pair).potentials(*given)
            for k, (_, standard) in enumerate(sides):
                gains = potentials[k] * slope[:, None]
                weights[k] = through_normalising(gains, standard.weights, standard.mass)
        return Gradients(Inputs(points.mT, weights[0], reference.mT, weights[1], None))

    def replay(self, pair: Pair, memo: SavedState, order: int, involved: Inputs[bool]) -> Replay:
        if not (involved.weights or involved.reference_weights):
            plan = SparsePlan.recall(memo)
            return Replay(lambda inputs: plan.cost(inputs.points.mT, inputs.reference_points.mT))
        forest = duals.Forest.recall(memo, pair)

        def dual_value(inputs: Inputs[Tensor]) -> Tensor:
            own, others = forest.potentials(inputs.points, inputs.reference_points)
            a, b = normalise(inputs.weights)[0], normalise(inputs.reference_weights)[0]
            return (a * own).sum(1) + (b * others).sum(1)

        return Replay(dual_value)
