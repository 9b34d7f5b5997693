"""A plan's mean squared distance, from its map alone.

It is the squared length of the map's displacement, plus the variance that the map averages away.
"""

from torch import Tensor


def lost_variance(variance: Tensor, centred: Tensor, weights: Tensor) -> Tensor:
    """The target's variance, less that of its maps ``(..., m, d)`` about the same centre."""
    return variance - (centred.square().sum(-1) * weights).sum(-1)


def plan_cost(maps: Tensor, reference: Tensor, weights: Tensor, lost: Tensor) -> Tensor:
    """The cost from a reference ``(..., m, d)`` with normalised weights ``(..., m)``."""
    return ((maps - reference).square().sum(-1) * weights).sum(-1) + lost
