"""What the values ``r_j (T_j - y_j, kappa)`` stand for."""

import math

import torch
from torch import Tensor

from ...measures.meshes import radius
from ...measures.numerics import normalise, or_one
from ..standardising.standardised import counted_weights

# In kappas. Mass that is further off leaves under 1% of its features, which is too little to
# restore it from.
FURTHEST = 3.0


def unit_of(points: Tensor, weights: Tensor, outliers: Tensor | None) -> Tensor:
    """Each reference's mean distance ``(R,)`` from its centre, or 1 if it is a single point."""
    counted = counted_weights(normalise(weights)[0], outliers)
    start = points.detach().take_along_dim(counted.argmax(1)[:, None, None], 1)
    return or_one(radius(points.double() - start, counted))


def unpacked(values: Tensor, starts: Tensor, units: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """The maps ``(..., R, m, d)``, and the mass ``(..., R, m)`` at each over its start's.

    Where nothing was matched, a point stays at its start and has no mass.
    """
    kappa = (math.sqrt(2) * reach * units.to(values.dtype))[:, None, None]
    matched = (values[..., -1:] / kappa).clamp_min(0)
    seen = matched > torch.finfo(values.dtype).eps ** 2
    moves = values[..., :-1] * seen / matched.where(seen, 1)
    lengths = (moves / kappa).square().sum(-1).clamp_max(FURTHEST**2)
    return starts + moves, matched[..., 0].square() * lengths.exp()
