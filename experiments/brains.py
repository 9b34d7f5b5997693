"""The MNI152 brain, which needs nilearn, and smooth warps of it."""

import torch
from torch import Tensor
from torch.nn import functional


def volume(side: int) -> Tensor:
    """The brain ``(side, side, side)``, in a cube of 233 mm."""
    from nilearn.datasets import load_mni152_template

    brain = torch.from_numpy(load_mni152_template(resolution=1).get_fdata()).float()
    cube = functional.pad(brain, (22, 22, 0, 0, 18, 18))[None, None]
    return (
        cube[0, 0]
        if side == 233
        else functional.interpolate(cube, [side] * 3, mode="trilinear")[0, 0]
    )


def slices(heights: list[int], side: int) -> Tensor:
    """Axial slices ``(B, 1, side, side)``, front upwards, at these millimetres from the bottom."""
    planes = volume(233)[..., [height + 22 for height in heights]].permute(2, 1, 0).flip(1)
    return functional.interpolate(planes[:, None], [side] * 2, mode="bilinear", antialias=True)


def places(shape: torch.Size) -> Tensor:
    """Each pixel's position ``(*shape, d)`` in [-1, 1], last axis first, as grid_sample has it."""
    identity = torch.eye(len(shape), len(shape) + 1)[None]
    return functional.affine_grid(identity, [1, 1, *shape], align_corners=False)[0]


def moved(images: Tensor, shifts: Tensor) -> Tensor:
    """Images ``(B, 1, *grid)`` that take each pixel from ``shifts`` ``(B, *grid, d)`` away."""
    return functional.grid_sample(images, places(images.shape[2:]) + shifts, align_corners=False)


def warped(images: Tensor, size: float) -> Tensor:
    """Each image under a random smooth warp, whose shifts have about this deviation."""
    grid, dim = images.shape[2:], images.dim() - 2
    coarse = size * torch.randn(len(images), dim, *[6] * dim)
    shifts = functional.interpolate(coarse, grid, mode="bicubic" if dim == 2 else "trilinear")
    return moved(images, shifts.movedim(1, -1))
