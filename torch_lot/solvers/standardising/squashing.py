"""Draw very far points in, so that their products with others stay within float64.

Where the sorted radii jump by more than ``2 ** MAX_RADIUS_GAP_BITS``, all the points beyond the
jump shrink by one power of two. Among themselves they lie as before, and they still outweigh all
nearer points, so a plan hardly changes. The factors are constants to autograd.
"""

import torch

from ...kernels.constants import MAX_RADIUS_GAP_BITS, MAX_UNCOMPRESSED_RADIUS
from .standardised import Standardised, radii_of


def squashed(side: Standardised) -> Standardised:
    """The measures with their far points drawn in."""
    present = side.weights > 0
    radii, order = radii_of(side.points)[:, 0].sort(1)
    bits = (radii.clamp_min(1).log2() * present.gather(1, order)).cummax(1).values
    cuts = (
        (bits.diff(prepend=torch.zeros_like(bits[:, :1])) - MAX_RADIUS_GAP_BITS)
        .floor()
        .clamp_min(0)
    )
    factors = torch.empty_like(bits).scatter_(1, order, cuts.cumsum(1).neg().exp2())
    points = side.points * factors[:, None]
    squares = points.square().sum(1) * present
    changed = side.extent > MAX_UNCOMPRESSED_RADIUS  # the other rows keep their bits
    return side._replace(
        points=points,
        variance=(squares * side.weights).sum(1).where(changed, side.variance),
        extent=squares.amax(1).sqrt().where(changed, side.extent),
        factors=factors,
    )
