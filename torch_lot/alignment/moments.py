"""Alignments that a measure's moments decide. Points run along the last axis, for speed."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..measures import Storage
from ..measures.numerics import normalise, or_one, root

ROUNDING = 1e-3  # of what centring first left over; a spread below this is only its rounding
DEPENDENT = 1e-10  # of a coordinate's variance; with less left, it is a sum of the earlier ones

Mean = Callable[[Tensor], Tensor]


def _mean_for(samples: Storage) -> Mean:
    """What averages values ``(..., k, n)`` over each sample, in a shape that broadcasts back."""
    dtype = samples.points.dtype
    if samples.offsets is None:
        shares = normalise(samples.weights, dtype)[0][:, None]
        return lambda values: (values * shares).sum(2, keepdim=True)
    weights = samples.weights.double()
    shares = weights / samples.per_point(or_one(samples.totals(weights)))
    return lambda values: samples.per_point(samples.totals((values * shares).T)).T.to(dtype)


def _unsheared(x: Tensor, sizes: Tensor, mean: Mean) -> Tensor:
    """Take from each coordinate its regression on the earlier ones, by Gram and Schmidt."""
    done, rest = [], x / or_one(sizes)
    for k in range(x.shape[-2] - 1):
        done.append(first := rest[..., :1, :])
        products = mean(rest * first)
        varies = (products[..., :1, :] > DEPENDENT) & (sizes[..., k : k + 1, :] > 0)
        slopes = products[..., 1:, :] * varies / products[..., :1, :].where(varies, 1)
        rest = torch.addcmul(rest[..., 1:, :], slopes, first, value=-1)
    return torch.cat([*done, rest], -2) * or_one(sizes)


def normalised(samples: Storage, kind: str) -> tuple[Tensor, Tensor]:
    """The points after centring and any further steps, and marks where a mean is not finite."""
    mean, x = _mean_for(samples), samples.points.mT.contiguous()
    x = x - mean(x)
    left = mean(x)  # far from the origin, the first mean's rounding is large
    x = x - left
    if kind in ("scale", "shear"):
        sizes = mean(x.detach().abs())
        sizes = sizes * (sizes > ROUNDING * left.detach().abs())
        x = _unsheared(x, sizes, mean) if kind == "shear" else x
        unit = sizes.amax(-2, keepdim=True)  # it keeps the squares in range, in any units
        x = x / or_one(unit)
        x = x / or_one(mean(root(x.square().sum(-2, keepdim=True))) * unit.sign())
    return x.mT, ~left.detach().isfinite()
