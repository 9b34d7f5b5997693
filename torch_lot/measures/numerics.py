"""Guards for floating-point arithmetic."""

import math

import torch
from torch import Tensor

BITS = math.log2(math.e)  # in a natural logarithm's unit
FLUSH = 55.0  # exponentials below exp(-FLUSH) are taken as zero, since denormals are very slow


def or_one(divisor: Tensor) -> Tensor:
    """Replace zeros with ones, for quotients that are zero or unused there."""
    return divisor + divisor.logical_not()


def root(squares: Tensor) -> Tensor:
    """The square root, with derivatives of zero at zero, where they would be NaN."""
    return or_one(squares).sqrt() * (squares != 0)


def scattered(count: int, device: torch.device) -> Tensor:
    """Fixed keys ``(count,)`` whose order visits the places evenly, with no stride to alias."""
    return torch.arange(count, device=device) * 40503 % 65536


def total(values: Tensor) -> Tensor:
    """Sum the last axis. torch splits a lone sum among its threads, so a twin keeps it whole."""
    if values.numel() == values.shape[-1] > 2**14:
        return values.expand(2, *values.shape).sum(-1, keepdim=True)[0]
    return values.sum(-1, keepdim=True)


def normalise(weights: Tensor, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    """Weights ``(b, n)`` over each row's mass, and that mass ``(b, 1)``.

    Signs and empty rows are kept. Dividing by the heaviest first keeps any units in range.
    """
    weights = weights.to(torch.promote_types(weights.dtype, dtype))
    heaviest = weights.detach().amax(1, keepdim=True).abs_()
    relative = (weights / or_one(heaviest)).to(dtype).contiguous()
    mass = total(relative)
    return relative / mass.clamp_min(1), mass * heaviest


def less_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Values ``(b, n)`` less each row's mean, by weights that sum to 1."""
    return values - (values * weights).sum(1, keepdim=True)


def through_normalising(gradient: Tensor, weights: Tensor, mass: Tensor) -> Tensor:
    """Carry a gradient ``(b, n)`` from ``weights`` that sum to 1 to those of this ``mass``."""
    return less_mean(gradient, weights) * (mass != 0) / or_one(mass)
