"""Small references as keys for a cache. Most calls repeat the last one's, or its values."""

from typing import NamedTuple

import torch
from torch import Tensor

LARGEST = 2**16  # coordinates; for more, work on the reference is a small part of a solve


class Contents(NamedTuple):
    """The bytes of references ``(R, m, d)`` and their weights, so that no change goes unseen."""

    shape: torch.Size
    points: tuple[bytes, torch.dtype]
    weights: tuple[bytes, torch.dtype]

    @classmethod
    def of(cls, points: Tensor, weights: Tensor) -> "Contents | None":
        """The key, or None if these are not worth one."""
        if not points.is_cpu or points.numel() > LARGEST:
            return None
        x, a = (
            each.to(torch.promote_types(each.dtype, torch.float32)) for each in (points, weights)
        )
        return cls(points.shape, (x.numpy().tobytes(), x.dtype), (a.numpy().tobytes(), a.dtype))

    def tensors(self) -> tuple[Tensor, Tensor]:
        """Copies of the points and the weights."""
        x, a = (torch.frombuffer(bytearray(data), dtype=kind) for data, kind in self[1:])
        return x.view(self.shape), a.view(self.shape[:2])
