"""Exact transport on a line, by sorting: the cumulative distribution transform."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...measures.numerics import or_one
from ..standardising import Standardised
from .sparse import SparsePlan


def order_of(values: Tensor) -> Tensor:
    """What sorts the last axis. On the CPU, NumPy's vectorised sort is several times faster."""
    values = values.detach()
    return torch.from_numpy(values.numpy().argsort()) if values.is_cpu else values.argsort()


def levels_of(weights: Tensor) -> Tensor:
    """The share of the mass up to and including each sorted point, which ends at exactly 1."""
    levels = weights.cumsum(-1)
    if not levels.is_cpu:  # each of a GPU's sums has an order of its own, so they could decrease
        rising = levels.detach().where(weights > 0, 0).cummax(-1).values
        levels = rising + (levels - levels.detach())
    return levels / or_one(levels[..., -1:])


def holders(levels: Tensor, ends: Tensor) -> Tensor:
    """The places ``(..., k)`` of the sorted points in which the levels ``ends`` ``(k,)`` fall."""
    wanted = ends.expand(*levels.shape[:-1], -1).contiguous()
    return torch.searchsorted(levels.detach(), wanted).clamp_max_(levels.shape[-1] - 1)


def share_means(
    x: Tensor, integral: Tensor, levels: Tensor, ends: Tensor, places: Tensor
) -> Tensor:
    """The quantile function's means ``(..., k - 1)`` between the ``ends``, held at ``places``.

    Each is a slope of that function's ``integral``, which is given at the levels. So no plan is
    listed.
    """
    beyond = (levels.gather(-1, places) - ends) * x.gather(-1, places)
    return (integral.gather(-1, places) - beyond).diff() / or_one(ends.diff())


def _levels(side: Standardised) -> tuple[Tensor, Tensor]:
    order = order_of(side.points[:, 0])
    return order, levels_of(side.weights.gather(1, order))


def maps(target: Standardised, reference: Standardised) -> Tensor:
    """The mean of the target's quantiles over each share of one reference, ``(b, m, 1)``."""
    order, (reference_order, ends) = order_of(target.points[:, 0]), _levels(reference)
    x, weights = target.points[:, 0].gather(1, order), target.weights.gather(1, order)
    ends = pad(ends[0], (1, 0), value=1e-300)  # past any leading weightless points
    places = holders(levels := levels_of(weights), ends)
    quantiles, integral = x.gather(1, places), weights.mul_(x).cumsum_(1)
    means = share_means(x, integral, levels, ends, places)
    # Rounding could carry the mean over a very thin share outside it.
    means = means.clamp_(quantiles[:, :-1], quantiles[:, 1:])
    return means.gather(1, reference_order.argsort().expand_as(means))[..., None]


def plan(target: Standardised, reference: Standardised) -> SparsePlan:
    """Merge the two lists of levels. Each point's arc is the interval that ends at its level."""
    (order, levels), (reference_order, ends) = _levels(target), _levels(reference)
    rows = len(levels)
    reference_order, ends = reference_order.expand(rows, -1), ends.expand(rows, -1).contiguous()
    first = _arcs(levels, order, ends, reference_order, ties_last=True)
    second = _arcs(ends, reference_order, levels, order, ties_last=False)
    flows = torch.cat([first[1], second[1]], 1) * levels[:, -1:]  # none, if the target is empty
    last = order.shape[1] + reference_order[:, -1:]
    roots = torch.arange(flows.shape[1], device=flows.device) == last
    return SparsePlan.of_partners(first[0], second[0], flows)._replace(roots=roots)


def _arcs(
    levels: Tensor, order: Tensor, others: Tensor, other_order: Tensor, ties_last: bool
) -> tuple[Tensor, Tensor]:
    """The partner and the flow of each point of one side, in the order that they were given."""
    before = torch.searchsorted(others, levels, right=ties_last)
    own_start, other_starts = pad(levels, (1, -1)), pad(others, (1, 0))
    flows = levels - torch.maximum(own_start, other_starts.gather(1, before))
    partners = other_order.gather(1, before.clamp_max_(others.shape[1] - 1))
    return (
        torch.empty_like(partners).scatter_(1, order, partners),
        torch.empty_like(flows).scatter_(1, order, flows),
    )
