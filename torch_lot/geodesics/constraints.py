"""Steps 7 to 9 of the paper's Algorithm 1: make a curve orthogonal to others, and a geodesic."""

import torch
from torch import Tensor

from ..functional import project_to_optimal
from ..measures import Measures
from ..measures.numerics import or_one
from .curve import Curve

COSINE = 0.02  # what counts as orthogonal
FREE_ROUNDS = 8


def orthogonal(curve: Curve, fields: Tensor, basis: Tensor) -> Tensor:
    """Remove from fields ``(B, m, d)`` their parts along an orthonormal basis ``(k, m, d)``."""
    return fields - torch.einsum("bk,kmd->bmd", curve.dot(fields[:, None], basis), basis)


def extend(curve: Curve, basis: Tensor) -> Tensor:
    """The orthonormal basis, with the curve's direction added."""
    direction = orthogonal(curve, curve.velocity[None], basis)
    return torch.cat([basis, direction / or_one(curve.norm(direction))])


def constrain(curve: Curve, basis: Tensor) -> Curve:
    """The curve, made orthogonal to the basis, with ``Y - V1`` and ``Y + V2`` optimal maps.

    Each projection disturbs the other, so they alternate. If they do not agree soon, the curve
    shrinks too, which ends the matter: every short enough field is an optimal map.
    """
    reference = Measures(curve.centre[None], curve.weights[None])
    fields = torch.stack([-curve.v1, curve.v2])
    for attempt in range(200):
        fields = orthogonal(curve, fields, basis) * (1.0 if attempt < FREE_ROUNDS else 0.9)
        fields = project_to_optimal(reference, curve.centre + fields) - curve.centre
        curve = curve._replace(v1=-fields[0], v2=fields[1])
        if curve.dot(curve.velocity, basis).norm() <= COSINE * curve.norm(curve.velocity):
            return curve
    return curve._replace(v1=torch.zeros_like(curve.v1), v2=torch.zeros_like(curve.v2))
