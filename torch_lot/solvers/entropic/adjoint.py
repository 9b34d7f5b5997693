"""The backward pass of an entropic map, by implicit differentiation, for every back end.

Write the plan as ``P_ij = a_i p_ij``, with the shares ``p = softmax_j(S + h)`` and the scores
``S_ij = <x_i, y_j> / epsilon``. A loss with gradient ``b_j G_j`` at the map ``T_j`` values mass on
an arc at ``z_ij = <G_j, x_i - T_j> - l_j``, and a target point at ``z_i = sum_j p_ij z_ij``. Then

    dL/da_i = z_i        dL/db_j = l_j        dL/dS_ij = P_ij (z_ij - z_i)

once the multipliers ``l`` make the loss blind to ``h``, which is a system in the
:mod:`~.laplacian`. Nothing is kept from the solver's iterations, and memory is linear.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.constants import (
    EDGE_ERROR_FACTOR,
    MARGINAL_ROUNDING_FACTOR,
    MAX_UNCOMPRESSED_RADIUS,
)
from ...kernels.interface import Inputs
from ...measures.numerics import or_one
from .laplacian import Laplacian
from .problem import Problem
from .settling import pattern
from .tiles import Tiles, split


class Adjoint(NamedTuple):
    """Gradients in standard units. Those that nothing wanted depends on are empty."""

    carried: Tensor  # (b, d, n): of the target's points as the map's values, the plan held fixed
    points: Tensor  # (b, d, n): of the same points, by way of the plan
    weights: Tensor  # (b, n), normalised
    reference_points: Tensor  # (b, d, m)
    reference_weights: Tensor  # (b, m), normalised
    warmth: Tensor  # (b, 1): of the log of epsilon
    doubt: Tensor  # (b,): about how far off these may be, relatively; infinite if a solve failed


def pull_back(
    problem: Problem, potentials: Tensor, maps: Tensor, slope: Tensor, wanted: Inputs[bool]
) -> Adjoint:
    """Carry a gradient ``(b, m, d)`` back from the maps that go with these potentials."""
    parts = [
        _pull_back(part, potentials[rows], maps[rows], slope[rows], wanted)
        for rows, part in split(problem)
    ]
    return parts[0] if len(parts) == 1 else Adjoint(*map(torch.cat, zip(*parts, strict=True)))


class Arcs(NamedTuple):
    """The values ``z_ij = <slopes_j, x_i> + offsets_j + refinement_j``."""

    slopes: Tensor  # (b, m, d)
    offsets: Tensor  # (b, m, 1)
    refinement: Tensor | None = None  # (b, m, 1): added once the large terms have cancelled

    def over(
        self, tiles: Tiles, positions: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Each tile's slice, shares ``p``, values ``z_i``, and excess ``p (z_ij - z_i)``."""
        for part, shares in tiles:
            excess = torch.baddbmm(self.offsets, self.slopes, positions[..., part]).mul_(shares)
            values = _centre(excess, shares)
            if self.refinement is not None:
                values += _centre(excess.addcmul_(shares, self.refinement), shares)
            yield part, shares, values[:, 0], excess

    def values(self, tiles: Tiles, positions: Tensor) -> Tensor:
        """Just the values ``z_i``, as ``(b, n)``, where there is no refinement."""
        terms = torch.cat([self.slopes, self.offsets], 2).mT
        means = torch.cat([terms @ shares for _, shares in tiles], 2)
        return (means[:, :-1] * positions).sum(1) + means[:, -1]


def _centre(excess: Tensor, shares: Tensor) -> Tensor:
    """Take each target point's mean out of its arcs, and return it."""
    means = excess.sum(1, keepdim=True)
    excess.addcmul_(shares, means, value=-1)
    return means


def weak_links_matter(wanted: Inputs[bool]) -> bool:
    """Added mass must cross them, so they decide the gradients by weights."""
    return wanted.weights or wanted.reference_weights


def probe(weights: Tensor) -> Tensor:
    """A change of the reference's weights ``(b, m)`` that rounding could make."""
    return MARGINAL_ROUNDING_FACTOR * torch.finfo(weights.dtype).eps * pattern(weights)


def _multipliers(
    problem: Problem, tiles: Tiles, arcs: Arcs, weak_links: bool
) -> tuple[Tensor, Tensor]:
    """The multipliers ``(b, m, 1)``, and the doubt that the potentials leave in the gradients."""
    weights = problem.reference.weights
    laplacian, imbalance = Laplacian(tiles, weights), torch.zeros_like(arcs.offsets)
    for part, shares, _, excess in arcs.over(tiles, problem.positions()):
        imbalance += (tiles.target.weights[:, None, part] @ excess.mT).mT
        laplacian.add(part, shares)
    residual, goals = weights - laplacian.marginal, imbalance
    rounding = torch.finfo(weights.dtype).eps
    if weak_links:  # Newton's next step, and the effect of rounding, show whether those are known
        gauges = torch.stack([residual, probe(weights).expand_as(residual)], 2)
        goals = torch.cat([imbalance, gauges], 2)
    found, failed = laplacian.solver()(goals)

    # Gradients come from the links, so the residual is weighed against them.
    doubt = (
        EDGE_ERROR_FACTOR
        * (residual.abs().sum(1) + MARGINAL_ROUNDING_FACTOR * rounding)
        / laplacian.degrees().sum(1)
    )
    if weak_links:
        steps = found[..., 1:] * weights.sign()[..., None]
        doubt = doubt.maximum(steps.abs().amax((1, 2)))
    if weights.shape[1] == 1:  # one point has no links, and needs none
        doubt = torch.zeros_like(doubt)
    return found[..., :1], doubt.clamp_max_(1).masked_fill_(failed, torch.inf)


def _balanced(
    problem: Problem, tiles: Tiles, arcs: Arcs, weak_links: bool
) -> tuple[Arcs, Tensor, Tensor]:
    """The arcs with the multipliers taken off, the multipliers ``(b, m)``, and their doubt."""
    multipliers, doubt = _multipliers(problem, tiles, arcs, weak_links)
    arcs = arcs._replace(offsets=arcs.offsets - multipliers)
    if problem.squashed:  # a far point's rounding is larger than the others' values: balance it too
        arcs = arcs._replace(refinement=torch.zeros_like(multipliers))
        rest, _ = _multipliers(problem, tiles, arcs, weak_links=False)
        arcs, multipliers = arcs._replace(refinement=-rest), multipliers + rest
    return arcs, multipliers[..., 0], doubt


def rounding_doubt(problem: Problem, multipliers: Tensor, slope: Tensor, result: Tensor) -> Tensor:
    """A result's relative error: the excess is a difference, and is then divided by epsilon.

    So are the scores, whose rounding grows with the root of the dimension.
    """
    given, found = (torch.linalg.vector_norm(each, dim=(1, 2)) for each in (slope, result))
    sizes = (multipliers * problem.reference.weights).norm(dim=1) + given
    roundings = (sizes / given.minimum(found)).clamp_min_(slope.shape[2] ** 0.5)
    return (roundings * (torch.finfo(slope.dtype).eps / problem.epsilon)).clamp_max_(1)


def _pull_back(
    whole: Problem, potentials: Tensor, maps: Tensor, slope: Tensor, wanted: Inputs[bool]
) -> Adjoint:
    # Weightless points, such as most pixels, matter only to their own weights' gradients. Where
    # points were drawn in, they stay, since a refinement needs the same rounding in every pass.
    problem = whole if whole.squashed else whole.weighty()
    tiles, b = Tiles.of_solution(problem, potentials), problem.reference.weights
    slopes = slope * (b.sign() / or_one(b))[..., None]
    # The multipliers absorb any offset. The map's keeps the sums small, unless an outlier sways it.
    anchors = (
        maps.clamp(-MAX_UNCOMPRESSED_RADIUS, MAX_UNCOMPRESSED_RADIUS) if problem.squashed else maps
    )
    arcs = Arcs(slopes, -(slopes * anchors).sum(2, keepdim=True))
    arcs, multipliers, doubt = _balanced(problem, tiles, arcs, weak_links_matter(wanted))

    if problem.target is not whole.target and wanted.points:
        problem, tiles = whole, Tiles.of_solution(whole, potentials)
    carried, points, weights, reference, warmth = _sums(problem, tiles, arcs, wanted)
    if problem.target is not whole.target and wanted.weights:
        weights = arcs.values(Tiles.of_solution(whole, potentials), whole.target.points)

    result = reference if wanted.reference_points else slope
    doubt = doubt.fmax(rounding_doubt(problem, multipliers, slope, result))
    if problem.squashed:
        multipliers = multipliers - (slopes * (maps - anchors)).sum(2)
    doubt.masked_fill_(problem.unsolvable, 0)
    return Adjoint(carried, points, weights, reference, multipliers, warmth, doubt)


def _sums(problem: Problem, tiles: Tiles, arcs: Arcs, wanted: Inputs[bool]) -> tuple[Tensor, ...]:
    """The fields ``carried``, ``points``, ``weights``, ``reference_points`` and ``warmth``."""
    x, a, y = problem.target.points, problem.target.weights, problem.reference.points
    # The warmth can be had from either side's gradient. Where points were drawn in, each side's
    # weights need their own side's.
    by_logs = wanted.blur or problem.squashed
    by_reference = wanted.reference_points or wanted.reference_weights
    by_target = wanted.points or (wanted.weights and problem.squashed)
    by_reference = by_reference or not (by_target or by_logs)
    nothing = x.new_empty(len(a), 0, 0)
    carried, points = (
        torch.empty_like(x) if own else nothing for own in (wanted.points, by_target)
    )
    reference = x.new_zeros(len(a), *y.shape[1:]) if by_reference else nothing
    weights, warmth = torch.empty_like(a) if wanted.weights else nothing, a.new_zeros(len(a))
    for part, shares, values, excess in arcs.over(tiles, problem.positions()):
        own = a[:, None, part]
        if wanted.weights:
            weights[:, part] = values
        if wanted.points:
            torch.mul(arcs.slopes.mT @ shares, own, out=carried[..., part])
        if by_target:
            torch.mul(y @ excess, own / problem.epsilon, out=points[..., part])
        if by_reference:
            reference.baddbmm_(x[..., part] * own, excess.mT, alpha=1 / problem.epsilon)
        if by_logs:
            # The excess sums to zero along either axis, so the shares' logs can stand in for the
            # scores. They are far smaller, and so is their rounding, beside this small gradient.
            logs = shares.clamp_min(tiles.floor).log_()
            warmth -= (logs.mul_(excess).sum(1) * a[:, part]).sum(1)
    if not by_logs:
        warmth = -(reference * y if by_reference else points * x).sum((1, 2))
    return carried, points, weights, reference, warmth[:, None]
