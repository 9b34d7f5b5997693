"""Digits as they come on paper, from scanners and from cameras."""

import io

import numpy as np
import torch
from PIL import Image


def jpeg(images, quality=60):
    def again(image):
        Image.fromarray((255 * image[0]).round().byte().numpy()).save(
            file := io.BytesIO(), "JPEG", quality=quality
        )
        return torch.from_numpy(np.array(Image.open(file)))[None] / 255

    return torch.stack([again(image) for image in images.clamp(0, 1)])


def _scanned(x):
    shade = torch.linspace(0, 0.15, x.shape[-1])
    return (0.9 - shade - 0.6 * x + 0.03 * torch.randn_like(x)).clamp(0, 1)


def _framed(x):
    return torch.nn.functional.pad(_scanned(x)[..., 1:-1, 1:-1], [1] * 4)


BACKGROUNDS = {
    "framed": _framed,
    "scanner's edge": lambda x: (1 - x).index_fill(-1, torch.arange(2), 0.1),
    "ink": lambda x: 1 - x,
    "grey": lambda x: 0.4 + 0.6 * x,
    "offset": lambda x: 0.05 + 0.9 * x,
    "scanned": _scanned,
    "noisy jpeg": lambda x: jpeg(0.2 + 0.7 * x + 0.05 * torch.randn_like(x)),
    "ink jpeg": lambda x: jpeg(1 - x),
}
