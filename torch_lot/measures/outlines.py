"""An image's edges, as points that have a place and a direction."""

import torch
from torch import Tensor

from .measures import Measures
from .numerics import normalise, or_one, root


def _neighbours(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The values before and after each along an axis. The ends repeat, so a frame is no edge."""
    count = values.shape[axis]
    padded = torch.cat([values.narrow(axis, 0, 1), values, values.narrow(axis, -1, 1)], axis)
    return padded.narrow(axis, 0, count), padded.narrow(axis, 2, count)


def _slope(images: Tensor, along: int) -> Tensor:
    """Sobel's: a central difference along one axis of ``(rows, *grid)``, smoothed on the others."""
    before, after = _neighbours(images, along)
    slope = after - before
    for axis in set(range(1, images.dim())) - {along}:
        before, after = _neighbours(slope, axis)
        slope = (before + after).add_(slope, alpha=2)
    return slope.flatten(1) / (2 * 4 ** (images.dim() - 2))


def outlines(images: Tensor, length: float) -> Measures:
    """See :class:`~torch_lot.Edges`."""
    measures = Measures.from_images(images)
    places = measures.storage.points.to(measures.dtype).mT.contiguous()
    pixels = measures.storage.weights.to(measures.dtype)
    unit = or_one(pixels.detach().abs().amax(1, keepdim=True))  # it keeps the squares in range
    pixels = (pixels / unit).unflatten(1, images.shape[2:])
    slopes = torch.stack([_slope(pixels, axis) for axis in range(1, pixels.dim())], 1)
    # Each pixel has its own unit too, or the derivatives of a faint one would overflow.
    pixel_units = or_one(slopes.detach().abs().amax(1))
    slopes = slopes / pixel_units[:, None]
    norms = root(slopes.square().sum(1))
    steepness = norms * pixel_units
    shares = normalise(steepness, measures.dtype)[0]
    centres = (places * shares[:, None]).sum(2, keepdim=True)
    radii = (root((places - centres).square().sum(1)) * shares).sum(1, keepdim=True)
    directions = slopes * (length * radii / or_one(norms))[:, None]
    points = torch.cat([places.expand_as(slopes), directions], 1).mT
    return Measures(points, steepness * unit)._in_samples(images.shape[1])
