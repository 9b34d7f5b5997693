"""A base for modules whose tensors get their shapes from ``fit``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .precise import Precise


class Fitted(Precise):
    """A module that can load the ``state_dict`` of a fitted twin before it is fitted itself."""

    _shaped_by_each_fit: tuple[str, ...] = ()  # these take a saved shape even after a fit

    @torch.inference_mode(False)
    def _reserve(self, *names: str, trained: bool = False) -> None:
        """Register empty buffers or parameters."""
        for name in names:
            setattr(self, name, (nn.Parameter if trained else nn.Buffer)(torch.empty(0)))

    @torch.inference_mode(False)
    def _store(self, **tensors: Tensor) -> None:
        """Replace the contents of parameters and buffers, which keep their identity."""
        for name, tensor in tensors.items():
            getattr(self, name).grad = None
            getattr(self, name).data = tensor.detach().clone(memory_format=torch.contiguous_format)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """If a fit fails or is interrupted, leave the module as it was."""
        half, tensors = self._half, (self._parameters | self._buffers).items()
        before = {name: tensor.data for name, tensor in tensors if tensor is not None}
        try:
            yield
        except BaseException:
            self._store(**before)
            self._half = half
            raise

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, own in (self._parameters | self._buffers).items():
            saved = state.get(prefix + name)
            if own is None or saved is None:
                continue
            if own.numel() == 0 or name in self._shaped_by_each_fit:
                self._store(**{name: saved.to(own.device)})
        super()._load_from_state_dict(state, prefix, *rest)
