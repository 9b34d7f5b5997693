"""Find optimal plans between standardised measures."""

import torch
from torch import Tensor

from ..entropic import backends
from ..entropic.problem import Problem
from ..jit.threads import arrays, share
from ..standardising import Standardised
from ..standardising.squashing import squashed
from . import quantile
from .sparse import SparsePlan

ROUGH_BLUR, ROUGH_TOL, ROUGH_ITERATIONS = 0.07, 0.01, 200  # of the solve that guesses the prices


def optimal_plan(
    target: Standardised, reference: Standardised, start: SparsePlan | None = None
) -> SparsePlan:
    """Optimal plans between float64 targets and one reference, or one each.

    Args:
        target: The targets. Bad and empty ones get no flow.
        reference: The reference or references.
        start: The result of an earlier call with the same weights and nearby points.
    """
    usable = target.usable & reference.usable
    target = target._replace(weights=target.weights.where(usable[:, None], 0))
    if target.points.shape[1] == 1:
        plan = quantile.plan(target, reference)
    else:
        plan = _by_simplex(target, reference, start)
    if target.outliers is None and reference.outliers is None:
        return plan
    return plan.cleaned(target.weights, reference.weights, _lopsided(target, reference))


def _lopsided(target: Standardised, reference: Standardised) -> Tensor:
    return target.has_outliers() | reference.has_outliers()


def _by_simplex(
    target: Standardised, reference: Standardised, start: SparsePlan | None
) -> SparsePlan:
    device, count = target.points.device, target.weights.shape[1]
    if device.type != "cpu":
        target, reference = (side.to("cpu", torch.float64) for side in (target, reference))
    parents, flows = _trees(target, reference, start)
    nodes, ends = torch.arange(parents.shape[1], device="cpu"), parents.long()
    targets = torch.minimum(nodes, ends).clamp_(0, count - 1)
    references = ends.clamp_min_(nodes).sub_(count).clamp_min_(0)
    arcs = (each.to(device) for each in (targets, references, flows, parents < 0))
    return SparsePlan._make([*arcs, parents])


def _guessed_prices(target: Standardised, reference: Standardised) -> Tensor:
    """A rough entropic solve prices the arcs so well that few pivots are left."""
    far = target.outliers is not None or reference.outliers is not None
    sides = (squashed(side) if far else side for side in (target, reference))
    first, second = (side.to("cpu", torch.float32) for side in sides)
    rough = Problem(first, second, ROUGH_BLUR, ROUGH_TOL, ROUGH_ITERATIONS)
    prices = backends.solve("auto", rough).potentials.double().nan_to_num_(0, 0, 0)
    if far:
        # The point that is filled last is the tree's root. Prices are summed down from there, so
        # it must be a central one, or an outlier's rounding would be in them all.
        radii = reference.points.norm(dim=1).masked_fill(reference.weights == 0, torch.inf)
        central = radii == radii.amin(1, keepdim=True)
        prices.masked_fill_(central & _lopsided(target, reference)[:, None], -1e300)
    return prices


def _trees(
    target: Standardised, reference: Standardised, start: SparsePlan | None
) -> tuple[Tensor, Tensor]:
    """The parents and flows ``(b, n + m)`` of optimal trees."""
    from . import simplex  # it imports Numba

    (rows, _, count), size = target.points.shape, reference.weights.shape[1]
    if start is None or start.parents is None:
        guesses = _guessed_prices(target, reference)
        flows = guesses.new_zeros(rows, count + size)
        parents = torch.full_like(flows, -1, dtype=torch.int32)
    else:
        parents, flows = start.parents.clone(), start.flows.to("cpu", copy=True)
        guesses = flows.new_empty(0, size)
    given = arrays(target.points, target.weights, reference.points, reference.weights)
    basis = arrays(guesses, parents, flows)
    share(simplex.solve_trees, range(rows), 4 * count * size, given, *basis)
    return parents, flows
