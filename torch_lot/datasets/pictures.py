"""Bring a decoded picture to the channels and the size that are asked for."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from ..measures.validation import check_counts
from .formats import Picture, white

MOST_PIXELS = {2: 2**22, 3: 2**24}  # in a picture and in a volume


class Pixels(NamedTuple):
    """An opaque picture. An integer type's greatest value has become 1."""

    values: Tensor  # (C, *grid), float32
    white: float
    extent: tuple[float, ...] | None


def _unit(pixels: np.ndarray) -> int:
    """Wide integers are numbers, as floats are: they are not meant to fill their type."""
    return np.iinfo(pixels.dtype).max if pixels.dtype.kind in "ui" and pixels.itemsize <= 2 else 1


def _floats(pixels: np.ndarray) -> np.ndarray:
    return np.divide(pixels, np.float32(_unit(pixels)), dtype=np.float32, order="C")


def grey(colours: np.ndarray) -> np.ndarray:
    """Floats ``(1, *grid)``. Grey that was saved as colour comes back to the last bit."""
    if len(colours) == 1 or (colours[0] == colours[1:]).all():
        return _floats(colours[:1])
    red, green, blue = (_floats(plane[None]) for plane in colours)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _paper(colours: np.ndarray, alpha: np.ndarray, top: float) -> np.ndarray | float:
    """What lies under a picture with transparency, when its polarity is not given."""
    stretch, seen = (-1, *[1] * alpha.ndim), np.argwhere(alpha > 0)
    # The picture's own border, or that of a rectangle of paper inside a transparent margin.
    box = tuple(map(slice, seen.min(0), seen.max(0) + 1)) if len(seen) else ()
    for part, least in (((), 0.5), (box, 0.95)):
        opaque, inner = alpha[part] == 1, colours[:, *part]
        border = np.ones(opaque.shape, bool)
        border[..., 1:-1, 1:-1] = False
        if opaque[border].mean() > least and np.ptp(inner[:, opaque], 1).any():
            return np.median(inner[:, border & opaque], 1).reshape(stretch)
    key = colours.reshape(len(colours), -1)[:, alpha.argmin()].reshape(stretch)
    if ((colours == key).all(0) == (alpha < 1)).all():  # the paper's own colour was keyed out
        return key
    return top if (colours.mean(0) * alpha).sum() < top / 2 * alpha.sum() else 0.0


@dataclass(frozen=True)
class Style:
    """See the arguments of the same names in :class:`~torch_lot.lightning.ImageDataModule`."""

    channels: int = 1
    invert: bool | None = None
    size: int | None = None

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise ValueError(f"channels must be 1 or 3, not {self.channels}.")
        if self.size is not None:
            check_counts(size=self.size)

    def check(self, name: str, grid: tuple[int, ...]) -> None:
        """Refuse a picture that would take minutes to embed."""
        grid = grid if self.size is None else (self.size,) * len(grid)
        if math.prod(grid) > (most := MOST_PIXELS[len(grid)]):
            raise ValueError(
                f"{name} has {' x '.join(map(str, grid))} pixels, and the limit is {most:,}. Set "
                "the data's size option to shrink the images, such as --data.size 128."
            )

    def flatten(self, picture: Picture) -> Pixels:
        """Lay a picture on its paper, and resize it."""
        colours = grey(picture.colours) if self.channels == 1 else _floats(picture.colours)
        top = white(picture.colours) / _unit(picture.colours)
        if picture.alpha is not None and (alpha := _floats(picture.alpha)).min() < 1:
            paper = _paper(colours, alpha, top) if self.invert is None else top * self.invert
            colours = alpha * colours + (1 - alpha) * paper
        return Pixels(self.shaped(torch.from_numpy(colours), colours.ndim - 1), top, picture.extent)

    def shaped(self, images: Tensor, dim: int = 2) -> Tensor:
        """Resize ``(..., C, *grid)``, and repeat grey for each channel."""
        if self.size is not None and dim == 2:
            images = v2.functional.resize(images, [self.size] * 2)
        elif self.size is not None:  # v2 resizes the last two axes alone
            images = v2.functional.resize(images, [self.size] * 2).transpose(-3, -1)
            images = v2.functional.resize(images, [self.size] * 2).transpose(-3, -1)
        return images.expand(*images.shape[: -dim - 1], self.channels, *[-1] * dim)
