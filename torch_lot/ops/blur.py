"""The learned blur, ``base * exp(BLUR_CHANGE_RATE * change)`` clamped to ``BLUR_RANGE``."""

import math
from typing import Any

from torch import Tensor

from ..kernels.constants import BLUR_CHANGE_RATE, BLUR_RANGE

MIN_BLUR, MAX_BLUR = BLUR_RANGE
MAX_EXPONENT = 100.0  # it exceeds the range's logarithmic width, and math.exp does not overflow


def compute_blur(base: Tensor, change: Tensor | None) -> Tensor:
    """Compute the blur as a differentiable scalar tensor."""
    if change is None:
        return base
    return (base * (BLUR_CHANGE_RATE * change.double()).exp()).clamp(MIN_BLUR, MAX_BLUR)


def read_blur(base: Tensor, change: Tensor | None) -> float:
    """Compute the blur as a number. On a GPU this synchronizes."""
    if change is None:
        return base.item()
    blur = base.item() * math.exp(min(BLUR_CHANGE_RATE * change.item(), MAX_EXPONENT))
    return min(max(blur, MIN_BLUR), MAX_BLUR)


def compute_blur_derivative(blur: Any) -> Any:
    """Compute the derivative of ``blur``, a number or a tensor, with respect to ``change``."""
    return BLUR_CHANGE_RATE * blur * ((blur > MIN_BLUR) & (blur < MAX_BLUR))
