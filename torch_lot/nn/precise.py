"""A base for modules whose tensors are coordinates, which half precision would ruin."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..measures.hosting import is_hosted

HALVES = (torch.float16, torch.bfloat16)


class Precise(nn.Module):
    """In a half-precision model it keeps its own tensors as they were, and casts its output.

    On a device that the CPU works for, it keeps them on the CPU.
    """

    _half: torch.dtype | None = None
    _stays_on_host = True

    def __init__(self) -> None:
        super().__init__()
        self._half = torch.get_default_dtype() if torch.get_default_dtype() in HALVES else None

    def _output(self, tensor: Tensor) -> Tensor:
        return tensor if self._half is None else tensor.to(self._half)

    def _keeps(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        """Whether one of its tensors declines a cast."""
        return dtype in HALVES

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def carefully(tensor: Tensor) -> Tensor:
            if self._stays_on_host and is_hosted(probe.device):
                return tensor.cpu()
            moved = fn(tensor)
            declined = moved.dtype != tensor.dtype and self._keeps(tensor, moved.dtype)
            return tensor.to(moved.device) if declined else moved

        probe = fn(torch.empty(0, dtype=self._half or torch.float32, device="cpu"))
        self._half = probe.dtype if probe.dtype in HALVES else None
        return super()._apply(carefully, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A buffer that was stored in float64 stays so."""
        for name, own in self._buffers.items():
            if (
                own is not None
                and getattr(state.get(prefix + name), "dtype", None) == torch.float64
            ):
                self._buffers[name] = own.double()
        super()._load_from_state_dict(state, prefix, *rest)
