"""Draw measures on a grid, as sums of small Gaussians."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .blocks import blocks
from .numerics import normalise, root, scattered
from .pixels import Spacing, pixel_steps
from .storage import Storage

NARROWEST = 0.5  # in pixels; a narrower Gaussian would pull its mass towards a pixel's centre
WIDEST = 0.04  # of the longest side, so that a few lone points stay dots
PROBES = 256  # the most points whose neighbours are looked up


def _stroke(points: Tensor, weights: Tensor) -> Tensor:
    """Widths ``(b, n)`` that just join neighbours, from the gap to the third nearest point.

    Gaps are measured at some scattered points, and every point takes that of the nearest.
    """
    count, absent = weights.shape[1], weights == 0
    scatter = scattered(count, points.device)
    probed = min(count, PROBES, max(2**24 // count, 16))
    chosen = scatter.masked_fill(absent, -1).topk(probed).indices
    probes = points.take_along_dim(chosen[..., None], 1)
    gaps = torch.cdist(
        probes.detach(), points.detach(), compute_mode="donot_use_mm_for_euclid_dist"
    )
    nearest = gaps.masked_fill(absent.gather(1, chosen)[..., None], torch.inf).min(1).indices
    gaps = gaps.masked_fill((gaps == 0) | absent[:, None], torch.inf)
    found, places = (x[..., -1] for x in gaps.topk(min(3, count), largest=False))
    # cdist has no forward mode, so the gaps that count are measured again.
    third = root((probes - points.take_along_dim(places[..., None], 1)).square().sum(2))
    return 0.55 * third.where(found.isfinite(), 0).gather(1, nearest)


def _splat(pixels: Tensor, weights: Tensor, widths: Tensor, grid: Sequence[int]) -> Tensor:
    """Draw points ``(b, n, d)`` in pixel units. Each axis's profile sums to 1, so mass is kept."""
    image = weights[..., None]
    for axis, count in enumerate(grid):
        ticks = torch.arange(count, device=pixels.device)
        offsets = (ticks - pixels[..., axis, None].clamp(-count, 2 * count)) / widths[
            ..., axis, None
        ]
        profile = torch.threshold((offsets.square() / -2).softmax(2), 1e-12, 0)
        if axis == len(grid) - 1:
            image = image.mT @ profile
        else:
            image = (image[..., None] * profile[:, :, None]).flatten(2)
    return image.view(-1, 1, *grid)


def render(
    storage: Storage, dtype: torch.dtype, grid: Sequence[int], spacing: Spacing, width: float | None
) -> Tensor:
    """See :meth:`torch_lot.Measures.to_images`."""
    steps = storage.points.new_tensor(pixel_steps(grid, spacing), dtype=dtype)
    counts = steps.new_tensor(grid)
    images = steps.new_zeros(storage.rows(), 1, *grid)
    # Memory for one point's profiles: all axes but the last are multiplied out.
    footprint = max(images.shape[2:].numel() // grid[-1], grid[-1], PROBES)
    for block in blocks(storage, footprint, features=footprint):
        weights = normalise(block.weights)[0].to(dtype)
        points = block.points.to(dtype).expand(len(weights), -1, -1)
        if width is None:
            unit = steps.min()
            stroke = (_stroke(points / unit, weights) * unit).minimum(
                WIDEST * (counts * steps).max()
            )
        else:
            stroke = torch.full_like(weights, width)
        widths = (stroke[..., None] / steps).clamp_min(NARROWEST)
        length = max(2**22 // footprint, 1)
        columns = points / steps + (counts - 1) / 2, weights, widths
        for pixels, shares, sizes in zip(*(x.split(length, 1) for x in columns), strict=True):
            images[block.rows] += _splat(pixels, shares, sizes, grid)
    return images
