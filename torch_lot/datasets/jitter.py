"""Random shifts and scalings that keep the whole image in view."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2


@dataclass(frozen=True)
class Jitter:
    """See the arguments of the same names in :class:`~torch_lot.lightning.ImageDataModule`."""

    canvas: int | None = None
    scale: tuple[float, float] = (1.0, 1.0)
    shift: float = 0.0

    def __post_init__(self) -> None:
        if not (0 < self.scale[0] <= self.scale[1] and 0 <= self.shift <= 1):
            raise ValueError(
                f"scale must be (low, high) with 0 < low <= high, and shift in [0, 1], not "
                f"{self.scale} and {self.shift}."
            )

    @staticmethod
    def draw(count: int, seed: int | None = None) -> Tensor:
        """The random numbers ``(count, 3)`` that decide each image's fate."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        return torch.rand(count, 3, generator=generator)

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        """Move images ``(B, C, H, W)``."""
        if self == Jitter():
            return images
        if images.dim() != 4:
            raise ValueError("canvas, scale and shift move pictures, not volumes.")
        size = torch.tensor(images.shape[:1:-1])
        canvas = size if self.canvas is None else torch.tensor([self.canvas] * 2)
        room = canvas - self.scale[1] * size
        if room.min() < 0 or (self.shift and self.scale[0] * size.min() >= canvas.max()):
            raise ValueError(
                f"Images of {tuple(images.shape[2:])} pixels, scaled by {self.scale}, have no room "
                f"to move on a canvas of {canvas.flip(0).tolist()}: set a larger canvas."
            )
        scales = self.scale[0] + draws[:, :1] * (self.scale[1] - self.scale[0])
        offsets = self.shift * (draws[:, 1:] - 0.5) * (canvas - size * scales)
        # Padding adds to the far sides alone, so the image is scaled about its own centre.
        spare = (canvas - size).clamp_min(0)
        padded = v2.functional.pad(images, [0, 0, *spare.tolist()])
        moves = zip(padded, (offsets + (canvas - size) / 2).tolist(), scales.tolist(), strict=True)
        centre, bilinear = (size / 2).tolist(), InterpolationMode.BILINEAR
        moved = [
            v2.functional.affine(image, 0.0, move, scale, [0.0, 0.0], bilinear, center=centre)
            for image, move, (scale,) in moves
        ]
        return torch.stack(moved)[..., : canvas[1], : canvas[0]]
