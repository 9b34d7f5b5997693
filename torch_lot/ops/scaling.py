"""The factors ``sqrt(b_j / R)`` that turn maps into features."""

from functools import lru_cache

import torch
from torch import Tensor

from ..solvers.tiling.rows import NUMPY


def compute_feature_scales(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute the factors ``(R, m, 1)`` from the reference weights ``(R, m)``."""
    weights = weights.to(torch.promote_types(weights.dtype, dtype))
    return (weights / (weights.sum(1, keepdim=True) * weights.shape[0])).sqrt().to(dtype)[..., None]


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _compute_expanded_scales(
    data: bytes, weight_dtype: torch.dtype, shape: torch.Size, dtype: torch.dtype
) -> Tensor:
    weights = torch.frombuffer(bytearray(data), dtype=weight_dtype).view(shape[:2])
    return compute_feature_scales(weights, dtype).expand(shape).contiguous()


def get_constant_scales(weights: Tensor, values: Tensor) -> Tensor:
    """Get read-only factors for ``values`` ``(B, R, m, k)``, in plain eager mode.

    On the CPU they are cached by the bytes of ``weights``, and expanded so that the product is
    vectorized.
    """
    if not weights.is_cpu or weights.dtype not in NUMPY:
        return compute_feature_scales(weights, values.dtype)
    data = weights.numpy().tobytes()
    return _compute_expanded_scales(data, weights.dtype, values.shape[1:], values.dtype)
