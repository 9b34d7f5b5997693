"""Find a picture's background from its border, and keep what stands out from it."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

from .frames import without_frames
from .numerics import or_one

MOST = 4096  # border pixels that a shaded background is fitted to
RIPPLES = 10  # a clean picture may have a few faint specks of its own


class Foreground(NamedTuple):
    """What :func:`foreground` finds."""

    mass: Tensor  # (B, C, *grid)
    clear: Tensor  # (B,), whether it stands well clear of the border's own variation


class _Border(NamedTuple):
    """Places in a flattened picture."""

    faces: list[Tensor]
    whole: Tensor
    ticks: list[Tensor]  # each axis's pixel centres, in (-1, 1)
    terms: Tensor  # (len(whole), terms), the monomials of a quadratic surface


def _monomials(coordinates: Sequence[Tensor]) -> list[Tensor]:
    factors = [torch.ones_like(coordinates[0]), *coordinates]
    return [first * second for first, second in combinations_with_replacement(factors, 2)]


@lru_cache(maxsize=8)
def _border(grid: tuple[int, ...], device: torch.device) -> _Border:
    places = torch.arange(math.prod(grid), device=device).view(grid)
    # The first and last slices of a thin stack cut through the object, so they are no border.
    axes = [axis for axis, count in enumerate(grid) if count > min(max(grid) / 4, 16)]
    faces = [places.select(axis, end).flatten() for axis in axes for end in (0, -1)]
    whole = torch.cat(faces).unique()
    if len(whole) > MOST:
        order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(0))
        whole = whole[order[:MOST]]
    ticks = [(2 * torch.arange(count, device=device).float() + 1) / count - 1 for count in grid]
    at = [each[index] for each, index in zip(ticks, torch.unravel_index(whole, grid), strict=True)]
    return _Border(faces, whole, ticks, torch.stack(_monomials(at), 1))


def _typical(residuals: Tensor) -> Tensor:
    return residuals.abs().median(-1, keepdim=True).values


def _shading(edge: Tensor, terms: Tensor) -> Tensor:
    """The coefficients ``(b, terms)`` of a surface through borders ``(b, n)`` of median zero.

    They are zero unless the surface fits clearly better than a level does. Pixels that lie far
    from it belong to the object, and are left out of the next fit.
    """
    ridge, residuals = 0.01 * torch.eye(terms.shape[1]).to(terms), edge
    for _ in range(3):
        used = terms * (residuals.abs() <= 4 * _typical(residuals))[..., None]
        coefficients = torch.linalg.solve(used.mT @ terms + ridge, used.mT @ edge[..., None])[
            ..., 0
        ]
        residuals = edge - coefficients @ terms.T
    return coefficients * (_typical(residuals) < 0.75 * _typical(edge))


def _contrast(planes: Tensor, border: _Border) -> Tensor:
    """Pictures ``(b, *grid)`` less their backgrounds."""
    edge = planes.flatten(1)[:, border.whole]
    level = edge.median(1, keepdim=True).values
    edge, stretch = edge - level, (-1, *[1] * len(border.ticks))
    contrast = planes - level.view(stretch)
    if len(uneven := _typical(edge)[:, 0].nonzero()[:, 0]):
        coefficients = _shading(edge[uneven], border.terms.to(edge))
        shaded = coefficients.any(1)
        axes = [each.view(stretch[: len(border.ticks) - k]) for k, each in enumerate(border.ticks)]
        factors = zip(coefficients[shaded].T, _monomials(axes), strict=True)
        contrast[uneven[shaded]] -= sum(each.view(stretch) * term for each, term in factors)
    return contrast


def _quantile(values: Tensor, share: float) -> Tensor:
    return values.kthvalue(math.ceil(share * values.shape[1]), 1, keepdim=True).values


def _noise(pixels: Tensor, border: _Border) -> Tensor:
    """The background's deviation ``(b, 1)``, from its upper tail, which clipping leaves whole.

    An object that touches the border is no noise, so the quietest side bounds the estimate.
    """
    overall = _quantile(pixels[:, border.whole], 0.8) / 0.84
    quietest = torch.stack([_quantile(pixels[:, face], 0.92) for face in border.faces]).amin(0)
    return overall.minimum(2 * quietest).clamp_min(0)


def _around(planes: Tensor, join: Callable[..., Tensor]) -> Tensor:
    """Join each pixel with its neighbours, as by ``torch.add``."""
    for axis, count in enumerate(planes.shape[1:], 1):
        joined = planes.clone()
        for own, other in ((0, 1), (1, 0)):
            part = joined.narrow(axis, own, count - 1)
            join(part, planes.narrow(axis, other, count - 1), out=part)
        planes = joined
    return planes


def _ringing(planes: Tensor) -> Tensor:
    """The height ``(b, 1)`` of the ripples that JPEG leaves near an object, if there are many.

    They do not reach the border. Each is a faint peak beside bare background.
    """
    pixels = planes.flatten(1)
    faint = (pixels > 0) & (pixels < 0.25 * pixels.amax(1, keepdim=True))
    peaks = (planes == _around(planes, torch.maximum)) & _around(planes <= 0, torch.logical_or)
    ripples = faint & peaks.flatten(1)
    count = ripples.sum(1, keepdim=True)
    return (pixels * ripples).sum(1, keepdim=True) / or_one(count) * (count >= RIPPLES)


def _denoised(planes: Tensor, noise: Tensor, border: _Border) -> tuple[Tensor, Tensor]:
    """Flattened planes, zero where noise could explain them; and whether their peak is clear.

    A pixel is judged by its neighbourhood, in which a stroke adds up and noise cancels. The
    threshold is the most that so many pixels of noise would reach.
    """
    pixels, smooth = (
        planes.flatten(1),
        _around(planes, torch.add).flatten(1) / 3 ** (planes.dim() - 1),
    )
    independent = noise / 3 ** ((planes.dim() - 1) / 2)
    threshold = _noise(smooth, border).maximum(independent) * math.sqrt(
        2 * math.log(pixels.shape[1])
    )
    peak = smooth.amax(1, keepdim=True)
    kept = (smooth > threshold.minimum(peak / 2)) & (pixels > noise.minimum(peak / 2))
    return pixels * kept, (_quantile(smooth[:, border.whole].abs(), 0.9) < 0.3 * peak)[:, 0]


@torch.no_grad()
def foreground(images: Tensor, invert: bool | None = None) -> Foreground:
    """See :class:`torch_lot.transforms.RemoveBackground`. It takes floats ``(B, C, *grid)``."""
    if not images.sum().isfinite() and not images.isfinite().all():
        raise ValueError("An image has a pixel that is not finite (NaN or inf).")
    if not len(images):
        return Foreground(images.clone(), images.new_ones(0, dtype=torch.bool))
    border = _border(tuple(images.shape[2:]), images.device)
    contrast = _contrast(without_frames(images.flatten(0, 1)), border).reshape(len(images), -1)
    if invert is None:  # noise has no skew, so the object decides
        unit = or_one(contrast.abs().amax(1, keepdim=True))
        dark = (contrast / unit).pow_(3).sum(1, keepdim=True) < 0
        contrast = contrast * (1 - 2 * dark)
    elif invert:
        contrast = -contrast
    pixels = contrast.view(-1, images.shape[2:].numel())
    planes = pixels.view(-1, *images.shape[2:])
    noise = _noise(pixels, border)
    noise = noise.where(noise > 0, _ringing(planes))
    mass, clear = pixels.clamp_min(0), torch.ones_like(noise[:, 0], dtype=torch.bool)
    if len(noisy := noise[:, 0].nonzero()[:, 0]):
        mass[noisy], clear[noisy] = _denoised(planes[noisy], noise[noisy], border)
    mass.abs_()  # no negative zeros
    return Foreground(mass.view(images.shape), clear.view(images.shape[:2]).any(1))
