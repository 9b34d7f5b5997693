"""Steps for torchvision's ``v2.Compose``. A label that is passed beside the image is left alone."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from .datasets.formats import of_pillow
from .datasets.pictures import Style
from .measures.background import foreground
from .measures.validation import check_counts

IMAGES = (Image.Image, tv_tensors.Image, lambda x: type(x) is Tensor)


def _pixels(image: Image.Image | Tensor) -> Tensor:
    """Floats, with an integer type's greatest value at 1. Transparency becomes background."""
    if isinstance(image, Image.Image):
        picture = of_pillow(image)
        return Style(len(picture.colours)).flatten(picture).values
    pixels = image.as_subclass(Tensor)
    if pixels.is_floating_point():
        return pixels.to(torch.promote_types(pixels.dtype, torch.float32))
    return pixels.float() / (1 if pixels.dtype == torch.bool else torch.iinfo(pixels.dtype).max)


class RemoveBackground(v2.Transform):
    """Give the mass to what stands out from a picture's background, be it bright or dark.

    The background's level, its shading and its noise are found from each picture's own border,
    and are taken off. A picture on clean black is unchanged. It takes a PIL image or a tensor
    ``(..., C, *grid)``, and gives floats of that shape, without a gradient.

    Args:
        invert: True if the object is darker than its background, and False if it is brighter. By
            default each picture decides.
        dim: The number of axes in the grid: 3 for volumes.

    Example:
        >>> paper = torch.tensor([[[0.75, 0.75, 0.75], [0.75, 0.25, 0.75], [0.75, 0.75, 0.75]]])
        >>> RemoveBackground()(paper)[0, 1].tolist()
        [0.0, 0.5, 0.0]
    """

    _transformed_types = IMAGES

    def __init__(self, invert: bool | None = None, dim: int = 2) -> None:
        super().__init__()
        check_counts(dim=dim)
        self.invert, self.dim = invert, dim

    def transform(self, image: Any, params: dict[str, Any]) -> Tensor:
        """torchvision's hook."""
        pixels = _pixels(image)
        if pixels.dim() <= self.dim:
            raise ValueError(
                f"An image of shape {tuple(pixels.shape)} needs channels and {self.dim} axes: add "
                "a channel axis, x[None], or set dim."
            )
        batch = pixels.reshape(-1, *pixels.shape[-self.dim - 1 :])
        mass = foreground(batch, self.invert).mass.view(pixels.shape)
        return mass if type(image) is Tensor else tv_tensors.Image(mass)


class Embed(v2.Transform):
    """A layer for one sample at a time, as a data set's ``transform``.

    It takes a PIL image, an image or a volume ``(C, *grid)``, or a cloud ``(n, d)``, and gives
    ``(out_features,)``, without a gradient. Calling the layer on whole batches is faster.

    Args:
        layer: An :class:`~torch_lot.LOTEmbedding`, or any module that takes a batch.

    Example:
        >>> from torch_lot import LOTEmbedding, references
        >>> steps = v2.Compose([RemoveBackground(), Embed(LOTEmbedding(references.gaussian(70)))])
        >>> steps(torch.eye(28)[None]).shape
        torch.Size([140])
    """

    _transformed_types = IMAGES

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        self.layer = layer

    @torch.no_grad()
    def transform(self, sample: Any, params: dict[str, Any]) -> Tensor:
        """torchvision's hook."""
        is_cloud = type(sample) is Tensor and sample.dim() == 2
        return self.layer((sample if is_cloud else _pixels(sample))[None])[0]
