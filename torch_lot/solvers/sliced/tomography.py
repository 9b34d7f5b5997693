"""From the quantiles of an image's projections back to the image.

The quantiles give a histogram along each direction. Pixels are then multiplied, in turn for small
sets of directions, by how far their own histograms fall short of those: expectation maximisation
with ordered subsets. Unlike filtered back-projection it keeps mass positive and blank areas blank,
and it does not need evenly spread directions.
"""

import math
from collections.abc import Sequence
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...measures.numerics import or_one
from ...measures.pixels import Spacing, pixel_centres, pixel_steps

FINE = 16  # places in a bin, to the nearest of which a pixel is projected
UPDATES = {1: 1, 2: 24, 3: 48}  # by dimension; more would begin to show the shares as stripes
TAIL = 1.5  # how much further an outermost share reaches outwards from its mean than inwards
BLOCK = 2**20  # projections of pixels that are worked on at a time


def _fraction(part: Tensor, rest: Tensor) -> Tensor:
    """``part / (part + rest)``, or a half if both are nothing."""
    return (part + 1e-9) / (part + rest + 2e-9)


def _distribution(means: Tensor) -> tuple[Tensor, Tensor]:
    """The knots and the levels of a piecewise linear distribution function with these means.

    Neighbouring shares meet nearer to the denser one. Each is then split at its mean, into two
    even parts that balance there.
    """
    first, last = means[..., :1], means[..., -1:]
    gaps = means.diff(prepend=first, append=last)
    gaps = torch.cat([gaps[..., 1:2], gaps[..., 1:-1], gaps[..., -2:-1]], -1)
    widths = gaps[..., :-1] * _fraction(gaps[..., 1:], gaps[..., :-1])
    inner = gaps[..., 1:-1] * _fraction(widths[..., :-1], widths[..., 1:])
    up, down = pad(inner, (0, 1)), pad(gaps[..., 1:-1] - inner, (1, 0))
    down = torch.cat([TAIL * up[..., :1], down[..., 1:]], -1)
    up = torch.cat([up[..., :-1], TAIL * down[..., -1:]], -1)
    knots = torch.cat([first - down[..., :1], torch.stack([means, means + up], -1).flatten(-2)], -1)
    lower = _fraction(up, down)
    masses = torch.stack([lower, 1 - lower], -1).flatten(-2) / means.shape[-1]
    return knots, pad(masses.cumsum(-1), (1, 0))


def _histograms(means: Tensor, reach: int) -> Tensor:
    """The mass at each whole number within ``reach``, shared out linearly between neighbours.

    That is the second difference of the distribution function's integral.
    """
    knots, levels = _distribution(means)
    integral = pad((knots.diff() * (levels[..., 1:] + levels[..., :-1]) / 2).cumsum(-1), (1, 0))
    slopes = pad(levels.diff() / or_one(knots.diff()), (0, 1))
    ticks = torch.arange(-reach - 1, reach + 2).to(knots).expand(*knots.shape[:-1], -1).contiguous()
    before = (torch.searchsorted(knots.detach(), ticks, right=True) - 1).clamp_min(0)
    knots, levels, integral, slopes = (
        x.gather(-1, before) for x in (knots, levels, integral, slopes)
    )
    past = (ticks - knots).clamp_min(0)
    return torch.threshold((integral + past * (levels + past * slopes / 2)).diff(n=2), 1e-10, 0)


def _updated(images: Tensor, wanted: Tensor, places: Tensor) -> Tensor:
    """Pixels ``(b, n)``, from histograms ``(b, s, bins)`` and the fine places ``(s, n)``."""
    (rows, slices, bins), upper = wanted.shape, torch.arange(FINE).to(images) / FINE
    places = places.expand(rows, -1, -1)
    fine = images.new_zeros(rows, slices, bins * FINE)
    fine = fine.scatter_add(2, places, images[:, None].expand_as(places)).view(
        rows * slices, bins, FINE
    )
    found = (fine * (1 - upper)).sum(2) + pad((fine * upper).sum(2), (1, -1))
    ratios = (wanted.flatten(0, 1) / (found + 1e-20))[..., None]
    fine = torch.lerp(ratios, pad(ratios, (0, 0, -1, 1)), upper).view(rows, slices, bins * FINE)
    return torch.threshold(images * fine.gather(2, places).mean(1), 1e-20, 0)


def reconstruct(means: Tensor, directions: Tensor, grid: Sequence[int], spacing: Spacing) -> Tensor:
    """Images ``(rows, *grid)`` of mass 1, from the shares' means ``(rows, slices, quantiles)``."""
    step, (slices, dim) = min(pixel_steps(grid, spacing)), directions.shape
    centres = pixel_centres(grid, spacing, means.device).T / step
    reach, axes = math.ceil(centres[:, 0].norm().item()) + 1, directions.detach().to(centres)
    shift = centres[0, 0] % 1  # so that the bins of the first axis lie on its pixels
    subsets = min(-(-slices // 2), UPDATES[dim])
    order = (torch.arange(subsets) * (5**0.5 - 1) / 2 % 1).argsort().tolist()  # far apart in turn
    largest, parts = max(-(-slices // subsets) * centres.shape[1], 8 * means.shape[1:].numel()), []
    for own in means.split(max(BLOCK // largest, 1)):
        wanted = _histograms(own.double().sort(2).values / step - shift, reach).to(means.dtype)
        images = means.new_ones(len(own), centres.shape[1])
        for k in islice(cycle(order), UPDATES[dim]):
            places = (axes[k::subsets] @ centres).add_(reach - shift).mul_(FINE).round_().long()
            images = _updated(images, wanted[:, k::subsets], places)
        parts.append(images / or_one(images.sum(1, keepdim=True)))
    return torch.cat(parts).view(-1, *grid)
