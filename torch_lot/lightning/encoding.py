"""Run a user's encoder, and read its output as measures."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..measures import as_measures


def encode(encoder: nn.Module, x: Any, channels: int, half: torch.dtype | None = None) -> Any:
    """An input for the layer. The encoder gets a tensor whole, and other clouds point by point.

    An output ``(B, C, *grid)`` is an image if the layer has ``C`` channels, and otherwise a set of
    ``C``-dimensional features. In a half-precision model the encoder runs under autocast.
    """
    weight = next(encoder.parameters(), None)

    def run(values: Tensor) -> Any:
        if weight is not None:
            values = values.to(weight.dtype if values.is_floating_point() else None).to(
                weight.device
            )
        with nullcontext() if half is None else torch.autocast(values.device.type, half):
            return encoder(values)

    if not isinstance(x, Tensor):
        return as_measures(x).moved(lambda points: run(points).to(points.device))
    encoded = run(x)
    if isinstance(encoded, Tensor) and encoded.dim() > 3 and encoded.shape[1] != channels:
        return encoded.flatten(2).mT
    return encoded
