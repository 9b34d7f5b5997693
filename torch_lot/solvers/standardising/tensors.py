"""Standardise in plain torch, on any device."""

import torch
from torch import Tensor

from ...kernels.constants import DEGENERATE_SCALE
from ...measures.numerics import normalise, or_one, total
from . import outliers
from .standardised import Standardised, counted_weights, heaviest, radii_of

# Coordinates are cut off here, which keeps scores finite. Only weightless points are left so.
FARTHEST = {torch.float32: 1e12, torch.float64: 1e120}


def _measured(given: Tensor, counted: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The standard points ``(b, d, n)``, their radii ``(b, n)``, the centre and the scale."""
    a, farthest = counted[:, None], FARTHEST[given.dtype]
    # A second pass removes the rounding error of the first mean, which is large far from zero.
    start = heaviest(given, counted)
    rough = start + total((given - start).mul_(a))
    x = given - rough
    weighted = x * a
    rest = total(weighted)
    # Dividing by a rough size first keeps the squares in range, in any units.
    size = or_one(total(weighted.abs_()).sum(1, keepdim=True))
    radii = radii_of(x.sub_(rest).div_(size).clamp_(-farthest, farthest))
    mean = total(radii * a)
    unit = mean.add_(mean.logical_not(), alpha=DEGENERATE_SCALE)
    return x.div_(unit), radii.div_(unit)[:, 0], rough + rest, unit * size


def standardise(points: Tensor, weights: Tensor, dtype: torch.dtype) -> Standardised:
    """See :func:`torch_lot.solvers.standardising.standardise`."""
    lightest, (weights, mass) = weights.amin(1), normalise(weights, dtype)
    given = points.mT.to(dtype, memory_format=torch.contiguous_format).contiguous()
    x, radii, centre, scale = _measured(given, weights)
    extent, marks = radii.mul_(weights.sign()).amax(1), None
    sound = (lightest >= 0) & (scale.view(-1) < torch.inf)
    if (rows := outliers.suspects(radii, weights, extent)) is not None:
        marks = outliers.marks(given.expand_as(x), weights, rows)
        x, radii, centre, scale = _measured(given, counted_weights(weights, marks))
        extent = radii.mul_(weights.sign()).amax(1)
        sound &= extent.double() < FARTHEST[torch.float64] / 1e3
    variance = total(radii.square_().mul_(weights)).view(-1)
    usable = sound & (mass.view(-1) > 0)
    return Standardised(x, weights, centre, scale, mass, variance, extent, sound, usable, marks)
