"""References that need no data."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..measures import Measures
from ..measures.lattice import check_cells
from ..measures.pixels import pixel_centres
from ..measures.validation import check_counts, has_values

DEVIATION = 1 / 3  # so that nearly all of a Gaussian lies within an image, [-1, 1]
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def gaussian(size: int, dim: int = 2) -> Measures:
    """``size`` points of equal weight, spread evenly under a centred, isotropic Gaussian.

    They are the same on every call, and lie in [-1, 1]: quantiles on a line, a sunflower spiral
    in the plane, and a Sobol sequence in more dimensions.

    Example:
        >>> gaussian(70)
        Measures(1 rows of 70 points in 2-D, torch.float32)
    """
    check_counts(size=size, dim=dim)
    steps = torch.arange(size, dtype=torch.float64)
    levels = (steps + 0.5) / size
    if dim == 1:
        points = torch.special.ndtri(levels)[:, None]
    elif dim == 2:
        radii, angles = (-2 * (-levels).log1p()).sqrt(), steps * GOLDEN_ANGLE
        points = torch.view_as_real(torch.polar(radii, angles))
    elif not has_values(levels):  # a model is being built on meta or fake tensors
        points = levels.new_empty(size, dim)
    else:
        cube = torch.quasirandom.SobolEngine(dim, scramble=True, seed=0).draw(
            size, dtype=steps.dtype
        )
        points = torch.special.ndtri(levels)[cube.argsort(dim=0, stable=True).argsort(0)]
    points = (points - points.mean(0)) * DEVIATION
    return Measures((points / points.abs().max().clamp_min(1)).float()[None])


def grid(shape: Sequence[int]) -> Measures:
    """Points of equal weight at the pixel centres of an image of this shape.

    Example:
        >>> grid((2, 2)).points
        tensor([[[-0.5000, -0.5000],
                 [-0.5000,  0.5000],
                 [ 0.5000, -0.5000],
                 [ 0.5000,  0.5000]]])
    """
    if not isinstance(shape, Sequence) or not all(isinstance(count, int) for count in shape):
        raise ValueError(f"shape must give the points along each axis, like (8, 8), not {shape!r}.")
    check_cells(math.prod(shape))
    return Measures(pixel_centres(shape, None).float().contiguous()[None])


def directions(slices: int, dim: int = 2) -> Tensor:
    """``(slices, dim)`` unit vectors for a sliced embedding, the same on every call.

    In the plane they are at even angles over half a turn, and in space on a spiral over half the
    sphere. In more dimensions they are random, but each ``dim`` in turn are at right angles.

    Example:
        >>> directions(2).round(decimals=4)
        tensor([[1., 0.],
                [0., 1.]])
    """
    check_counts(slices=slices, dim=dim)
    steps = torch.arange(slices, dtype=torch.float64)
    if dim == 1 and slices > 1:
        raise ValueError(f"A line has one direction, so dim=1 takes one slice, not {slices}.")
    if dim <= 2:
        angles = steps * math.pi / slices
        return torch.stack([angles.cos(), angles.sin()], 1)[:, :dim].float().contiguous()
    if dim == 3:
        heights, angles = (steps + 0.5) / slices, steps * GOLDEN_ANGLE
        radii = (1 - heights.square()).sqrt()
        return torch.stack([heights, radii * angles.cos(), radii * angles.sin()], 1).float()
    if not has_values(steps):
        return steps.new_empty(slices, dim, dtype=torch.float32)
    shape = -(-slices // dim), dim, min(dim, slices)
    noise = torch.from_numpy(np.random.RandomState(0).standard_normal(shape))
    frames = torch.linalg.qr(noise).Q.mT.flatten(0, 1)
    return frames[:slices].to(steps.device, torch.float32, copy=True).contiguous()
