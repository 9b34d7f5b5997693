"""Sources of images: files, a tensor, or any indexable data set."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .folders import Listing
from .formats import Picture, of_pillow, read_picture
from .pictures import Pixels, Style, grey
from .source import Memo, Source, fingerprint


class Images(Source):
    """A subclass decodes one picture; this brings a batch of them to a style."""

    noun = "images"
    wild = False  # whether backgrounds are whatever the pictures' makers left
    changing = False  # whether a picture may differ from one reading to the next

    def __init__(self, style: Style, *source: Any) -> None:
        super().__init__(*source)
        self.style, self._memo = style, Memo[Pixels]()

    def read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Images ``(B, C, *grid)``, and the value ``(B,)`` of white in each."""
        pictures = [self.pixels(row) for row in rows.tolist()]
        images = torch.stack([picture.values for picture in pictures])
        return images, torch.tensor([picture.white for picture in pictures], dtype=images.dtype)

    @cached_property
    def example(self) -> Pixels:
        """A picture that stands for the rest."""
        return self._memo.get(self.first, self._flattened)

    def pixels(self, row: int) -> Pixels:
        """One picture. Only those with a voxel spacing may differ in shape."""
        pixels = self._flattened(row)[0] if self.changing else self._memo.get(row, self._flattened)
        own, usual = (tuple(each.values.shape) for each in (pixels, self.example))
        spaced = {each.extent is not None for each in (pixels, self.example)}
        if len(own) != len(usual) or len(spaced) > 1:
            advice = "Pictures, stacks and NIfTI volumes cannot be mixed."
        elif own != usual and not any(spaced):
            advice = "Set the data's size option to resize them all."
        else:
            return pixels
        raise ValueError(
            f"{self.path(row)} has shape {own} and {self.path(self.first)} has {usual}. {advice}"
        )

    def _decode(self, row: int) -> Picture:
        raise NotImplementedError

    def _flattened(self, row: int) -> tuple[Pixels, int]:
        picture = self._decode(row)
        self.style.check(self.path(row), picture.colours.shape[1:])
        if self._marks[row] < 0 and not self.changing:
            self._marks[row] = _mark(picture)
        pixels = self.style.flatten(picture)
        return pixels, pixels.values.untyped_storage().nbytes()

    def _fingerprint(self, row: int) -> int:
        self._memo.get(row, self._flattened)
        return int(self._marks[row])


def _mark(picture: Picture) -> int:
    alpha = [] if picture.alpha is None else [grey(picture.alpha[None])]
    extent = [] if picture.extent is None else [np.array(picture.extent)]
    return fingerprint(grey(picture.colours), *(each for each in alpha if each.min() < 1), *extent)


class FileImages(Images):
    """The files of a listing."""

    wild = True

    def __init__(self, style: Style, listing: Listing, labels: Tensor, classes: list[str]) -> None:
        super().__init__(style, labels, classes, listing.names, listing.root, listing.skipped)

    def _decode(self, row: int) -> Picture:
        return read_picture(Path(self.path(row)))


class TensorImages(Images):
    """Grey images ``(B, H, W)``, as bytes or as floats in [0, 1]. Batches are read whole."""

    def __init__(self, style: Style, images: Tensor, labels: Tensor, classes: list[str]) -> None:
        super().__init__(style, labels, classes)
        self.images = images

    def read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """See :class:`Images`."""
        images = self.images[rows][:, None]
        images = images / 255 if images.dtype == torch.uint8 else images
        return self.style.shaped(images), images.new_ones(len(rows))

    def _decode(self, row: int) -> Picture:
        return Picture(self.images[row][None].numpy())

    def _fingerprints(self, rows: np.ndarray) -> list[int]:
        return list(map(fingerprint, grey(self.images.numpy()[rows][None]).swapaxes(0, 1)))


class DatasetImages(Images):
    """Items ``(image, label)``, whose images ``transform`` takes as they come."""

    def __init__(
        self,
        style: Style,
        dataset: Any,
        labels: Tensor,
        classes: list[str],
        transform: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__(style, labels, classes)
        self.dataset, self.transform, self.changing = dataset, transform, transform is not None

    def _decode(self, row: int) -> Picture:
        image = self.dataset[row][0]
        return _picture(image if self.transform is None else self.transform(image))

    def _fingerprint(self, row: int) -> int:
        return _mark(_picture(self.dataset[row][0])) if self.changing else super()._fingerprint(row)


def _picture(image: Any) -> Picture:
    if isinstance(image, Image.Image):
        return of_pillow(image)
    if not isinstance(image, Tensor) or image.dim() != 3 or len(image) not in (1, 3):
        found = f"{type(image).__name__} {tuple(getattr(image, 'shape', ()))}"
        raise ValueError(f"An image must be PIL's, or a tensor (1 or 3, H, W), not {found}.")
    return Picture(image.numpy(force=True))
