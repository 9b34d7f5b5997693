"""The backward pass, in float64 and in linear memory. It follows :mod:`..entropic.adjoint`.

A loss with gradient ``b_j (G_j, H_j / kappa)`` at the values is linear in the plan, and gains
``e_j = <G_j, T_j - y_j> + H_j`` from each unit of mass ``c_j`` at a reference point. With the slack
``s = epsilon / rho``, the multipliers ``l`` solve

    (L + s (2 + s) c) l = imbalance - s (1 + s) c e

and each arc's excess keeps the share ``s / (1 + s)`` of its target point's value ``z_i``, all of
which balanced transport takes off.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.interface import Inputs
from ...measures.numerics import or_one, through_normalising
from ..entropic.adjoint import Arcs
from ..entropic.tiles import split
from ..method import Gradients
from ..standardising import Pull
from .problem import Loose
from .settling import Settled


class _Found(NamedTuple):
    """Gradients in the reference's frame."""

    points: Tensor  # (b, d, n)
    weights: Tensor  # (b, n), normalised
    reference_points: Tensor  # (b, d, m)
    reference_weights: Tensor  # (b, m), normalised
    warmth: Tensor  # (b, 1): by the log of epsilon
    stretch: Tensor  # (b, 1): by the log of the frame's unit
    short: Tensor  # (b,)


def _multipliers(terrain: Settled, arcs: Arcs, gains: Tensor) -> tuple[Tensor, Tensor]:
    """``l`` as ``(b, m)``, and the rows on which the solver failed."""
    slack, masses, tiles = terrain.slack, terrain.weights, terrain.kernel
    goals = (masses * gains * (-slack * (1 + slack)))[..., None]
    for part, _, _, excess in arcs.over(tiles, tiles.target.points):
        goals = goals + excess @ terrain.flows[:, part, None]
    found, failed = terrain.solver()(goals)
    mean = (masses * gains).sum(1, keepdim=True) * (-(1 + slack) / (2 + slack))
    return found[..., 0] + mean, failed


def _pull_back(problem: Loose, potentials: Tensor, slope: Tensor) -> _Found:
    terrain, epsilon = Settled(problem, potentials), problem.epsilon
    (x, _), (y, b), tiles = problem.target[:2], problem.reference[:2], terrain.kernel
    slack, flows, masses, mass = terrain.slack, terrain.flows, terrain.weights, terrain.mass()
    slope = slope * (b.sign() / or_one(b))[..., None]
    slopes, growths, maps = slope[..., :-1], slope[..., -1] * problem.kappa, terrain.maps()
    gains = (slopes * (maps - y.mT)).sum(2) + growths
    arcs = Arcs(slopes, -(slopes * maps).sum(2, keepdim=True))
    multipliers, failed = _multipliers(terrain, arcs, gains)
    arcs = arcs._replace(offsets=arcs.offsets - multipliers[..., None])

    points, values, warmth = torch.empty_like(x), torch.empty_like(flows), torch.zeros_like(mass)
    by_reference = y * (masses * (gains + multipliers) * -slack)[:, None]
    for part, shares, values[:, part], excess in arcs.over(tiles, x):
        own, kept = flows[:, None, part], values[:, None, part] * (slack / (1 + slack))
        excess.addcmul_(shares, kept).mul_(own)
        points[..., part] = (y @ excess - x[..., part] * kept * own) / epsilon
        points[..., part] += slopes.mT @ shares * own
        by_reference.baddbmm_(x[..., part], excess.mT)
        warmth -= shares.clamp_min(tiles.floor).log_().mul_(excess).sum((1, 2))[:, None]

    # The log of each point's mass over its weight is minus its potential, over rho.
    ratios = [tilt.ratios * mass for tilt in terrain.tilts]
    worth = flows * values / (1 + slack), masses * (gains + multipliers)
    rows, columns = (
        w.xlogy(or_one(r)).sum(1, keepdim=True) for w, r in zip(worth, ratios, strict=True)
    )
    warmth += slack * (worth[1].xlogy(or_one(b)).sum(1, keepdim=True) - rows)
    return _Found(
        points=points * mass[..., None],
        weights=(values * ratios[0]).masked_fill_(problem.far, 0),
        reference_points=(by_reference / epsilon - slopes.mT * masses[:, None]) * mass[..., None],
        reference_weights=ratios[1] * (slack * gains + (1 + slack) * multipliers),
        warmth=warmth * mass,
        stretch=(2 * (warmth - rows - columns) + (masses * growths).sum(1, keepdim=True)) * mass,
        short=(terrain.short | failed) & ~problem.unsolvable,
    )


def pull_back(
    problem: Loose, weights: Tensor, potentials: Tensor, slope: Tensor, wanted: Inputs[bool]
) -> Gradients:
    """Carry a gradient ``(b, m, d + 1)`` back. ``weights`` are the target's, far points and all."""
    solved = problem if wanted.points or wanted.weights else problem.weighty()
    parts = [_pull_back(part, potentials[rows], slope[rows]) for rows, part in split(solved)]
    found, reference = _Found(*map(torch.cat, zip(*parts, strict=True))), problem.reference
    unit, pull = reference.scale[:, 0], Pull(found.stretch)
    by_weights = by_shares = None
    if wanted.weights:
        by_weights = through_normalising(found.weights * unit, weights, problem.target.mass)
    if wanted.reference_weights:
        by_shares = reference.pull_back_weights(found.reference_weights, pull) * unit
    inputs = Inputs(
        found.points.mT if wanted.points else None,
        by_weights,
        reference.pull_back_points(found.reference_points, pull).mT,
        by_shares,
        (found.warmth * unit)[:, 0] * (2 / problem.blur),
    )
    return Gradients(inputs, found.short)
