"""Find the few points, such as a sentinel of 1e9, that would swamp a measure's centre and scale.

A point is an outlier if it is over ``OUTLIER_RADIUS_RATIO`` times further out than the nearest
``BULK_FRACTION`` of the mass.
"""

import torch
from torch import Tensor

from ...kernels.constants import (
    BULK_CENTER_OFFSET,
    BULK_FRACTION,
    BULK_WIDTH_FACTOR,
    OUTLIER_MIN_RADIUS,
    OUTLIER_RADIUS_RATIO,
    OUTLIER_TRIM_ROUNDS,
)


def suspects(radii: Tensor, weights: Tensor, extent: Tensor) -> Tensor | None:
    """The rows that could have outliers, from the distances ``(b, n)`` over their mean."""
    if not (extent > OUTLIER_MIN_RADIUS).any():
        return None
    beyond = radii > BULK_CENTER_OFFSET + BULK_WIDTH_FACTOR * extent[:, None]
    rows = (
        ((weights * beyond).sum(1) < 1.001 - BULK_FRACTION) & (extent > OUTLIER_MIN_RADIUS)
    ).nonzero()[:, 0]
    return rows if len(rows) else None


def marks(points: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
    """Mark the outliers ``(b, n)`` of points ``(b, d, n)``, looking at the suspect rows alone."""
    found = torch.zeros_like(weights, dtype=torch.bool)
    found[rows] = _find(points[rows].double(), weights[rows].double(), points.dtype)
    return found


def _find(points: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    kept, levels = weights, weights.new_full((len(weights), 1), BULK_FRACTION - 1e-6)
    for _ in range(OUTLIER_TRIM_ROUNDS):
        centre = (points * kept[:, None]).sum(2, keepdim=True) / kept.sum(1)[:, None, None]
        radii = (points - centre).square_().sum(1).sqrt_()
        ordered, order = radii.sort(1)
        last = torch.searchsorted(weights.gather(1, order).cumsum_(1), levels)
        bulk = ordered.gather(1, last.clamp_max_(radii.shape[1] - 1))
        kept = weights * (radii <= bulk)
    # A bulk that is one point, up to rounding, has no shape to keep.
    rounding = 16 * torch.finfo(dtype).eps * centre.norm(dim=1)
    return (radii > OUTLIER_RADIUS_RATIO * bulk) & (bulk > rounding)
