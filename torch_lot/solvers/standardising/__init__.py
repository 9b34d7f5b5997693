"""Standardising: the units in which solvers work, and the way back out of them.

It is written in torch, for any device and for outliers, and compiled, for the CPU's usual rows.
"""

import torch
from torch import Tensor

from . import tensors
from .standardised import Pull, Standardised, standardised_again

__all__ = ["Pull", "Standardised", "standardise", "standardised_again"]


def standardise(points: Tensor, weights: Tensor, dtype: torch.dtype) -> Standardised:
    """Standardise points ``(b, n, d)``, or ``(1, n, d)`` for all rows, with weights ``(b, n)``."""
    if not points.is_cpu:
        return tensors.standardise(points, weights, dtype)
    from . import cpu  # it imports Numba

    result, suspect = cpu.standardise(points, weights, dtype)
    if not suspect.any():
        return result
    rows = torch.from_numpy(suspect).nonzero()[:, 0]
    again = tensors.standardise(points if len(points) == 1 else points[rows], weights[rows], dtype)
    result = result._replace(outliers=torch.zeros_like(result.weights, dtype=torch.bool))
    for field, values in zip(result, again, strict=True):
        if field is not None and values is not None:
            field[rows] = values
    return result
