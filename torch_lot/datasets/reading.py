"""The steps from a source of images to a batch for the layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..measures import Measures
from ..measures.background import foreground
from .images import Images
from .jitter import Jitter

PROBES = 64  # pictures that decide whether a data set has backgrounds
CLEAR = 0.85  # nearly all objects on a background stand clear of it, but about half of photographs


def has_backgrounds(source: Images, rows: Tensor, if_unchanged: bool = False) -> bool:
    """Whether these pictures are objects on backgrounds, unlike photographs or textures.

    With ``if_unchanged``, taking the backgrounds off must also change them little.
    """
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    verdicts = []
    for row in rows[order[:PROBES]].split(1):
        image = source.read(row)[0]
        mass, clear = foreground(image, source.style.invert)
        changed = (mass - image).abs().sum() > 0.05 * image.abs().sum()
        verdicts.append(bool(clear) and not (if_unchanged and changed))
    return sum(verdicts) >= CLEAR * len(verdicts)


def has_dark_objects(source: Images, rows: Tensor) -> bool:
    """Whether most of some of these pictures are darker where their objects are."""
    images = (source.read(row)[0] for row in rows[:: len(rows) // 9 + 1].split(1))
    dark = [bool((foreground(x).mass * (x - x.mean())).sum() < 0) for x in images]
    return 2 * sum(dark) > len(dark)


@dataclass(frozen=True)
class ImageReader:
    """Called with rows, it gives images ``(B, C, *grid)``, or measures if they have a spacing."""

    source: Images
    remove_background: bool
    transforms: Sequence[Callable[[Tensor], Tensor]]
    jitter: Jitter
    draws: Tensor | None  # for each row of the source, or None to draw anew

    def __call__(self, rows: Tensor) -> Tensor | Measures:
        if self.source.example.extent is None:
            return self._images(rows)
        return Measures.cat([self._spaced(row) for row in rows.split(1)])

    def _spaced(self, row: Tensor) -> Measures:
        image, extent = self._images(row), self.source.pixels(int(row)).extent or ()
        spacing = [length / count for length, count in zip(extent, image.shape[2:], strict=True)]
        return Measures.cat([Measures.from_images(image, spacing=spacing)])

    def _images(self, rows: Tensor) -> Tensor:
        (images, whites), invert = self.source.read(rows), self.source.style.invert
        if self.remove_background:
            images = foreground(images.contiguous(), invert).mass
        elif invert:
            images = (whites.view(-1, *[1] * (images.dim() - 1)) - images).clamp_min(0)
        images = self.jitter(
            images, Jitter.draw(len(rows)) if self.draws is None else self.draws[rows]
        )
        for transform in self.transforms:
            images = torch.stack([transform(image.clone()) for image in images])
        return images
