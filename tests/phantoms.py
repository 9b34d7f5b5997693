"""A made-up head, and a measure of likeness."""

import torch

from torch_lot.measures.pixels import pixel_centres


def phantom(side, hollow=1.0, dim=2, shift=0.0):
    """An oval with a sharp edge, ripples, and a dark middle of this size, on a black background."""
    places = pixel_centres([side] * dim, None) - shift
    radii = (places / torch.tensor([0.8, 0.65, 0.7][:dim])).norm(dim=1)
    body = ((1 - radii) * side / 4).clamp(0, 1) * (0.8 + 0.15 * (9 * places).sin().prod(1))
    middle = ((radii / hollow - 0.25) * side / 4).clamp(0.2, 1)
    return (body * middle).view([side] * dim).float()


def decibels(image, truth):
    """The peak signal-to-noise ratio."""
    return -10 * ((image - truth).square().mean() / truth.max() ** 2).log10()
