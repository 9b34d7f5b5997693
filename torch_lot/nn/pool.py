"""Pooling by transport, as a layer to drop into a network."""

from typing import Any

import torch
from torch import Tensor, nn

from ..measures import Measures
from ..measures.conversion import tensors
from ..measures.hosting import on_host
from ..measures.validation import check_counts, check_tensor
from ..ops import dispatch
from ..ops.registry import has_asynchronous_kernel
from ..solvers.settings import NAMES, Settings
from .embedding import LOTEmbedding

START = 0.1  # the first reference's deviation, which sets only how fast an optimiser turns it
RAGGED = "Pad the sets, and give a mask; or join them with torch.cat, and give an index."


class LOTPool(nn.Module):
    """Pool a set of features into ``size`` of them, by transport from a learned reference.

    It takes the place of attention pooling with ``size`` queries. Each reference point gathers an
    equal share of the set, and its output is the mean of that share, so no part is left out. An
    empty set gives zeros, a set with a non-finite value gives NaN, and the output has the input's
    dtype. With the fused CUDA kernel it never synchronizes with the host, so there a set that has
    a negative weight or does not converge also gives NaN.

    Args:
        dim: The number of features of each member of a set.
        size: The number of reference points.
        blur: How softly the set is shared out, relative to its own spread. A large blur tends to
            mean pooling. It must be positive.
        learn_blur: Whether the blur is trained.
        backend: As in :class:`LOTEmbedding`.

    Attributes:
        embedding: The :class:`LOTEmbedding` that holds the reference.
        blur, tol, max_iter, backend, on_empty: Its settings, which can be read and set here.

    Example:
        >>> pool = LOTPool(32)
        >>> pool(torch.randn(8, 32, 7, 7)).shape, pool.out_features
        (torch.Size([8, 512]), 512)
    """

    def __init__(
        self,
        dim: int,
        size: int = 16,
        *,
        blur: float = 0.3,
        learn_blur: bool = True,
        backend: str = Settings.backend,
    ) -> None:
        super().__init__()
        check_counts(dim=dim, size=size)
        self.dim, self.size = dim, size
        self.embedding = LOTEmbedding(
            self._start(),
            blur=blur,
            learn_blur=learn_blur,
            backend=backend,
            learnable=True,
            on_empty="zeros",
        )

    def _start(self) -> Tensor:
        return START * torch.randn(1, self.size, self.dim)

    def reset_parameters(self) -> None:
        """Draw a new reference, and forget what the blur has learned."""
        with torch.no_grad():
            self.embedding.reference_points.copy_(self._start())
            self.embedding.reference_weights.fill_(1 / self.size)
        self.embedding.blur = self.embedding.given_blur

    def __setattr__(self, name: str, value: Any) -> None:
        if name in NAMES:
            setattr(self.embedding, name, value)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.embedding, name) if name in NAMES else super().__getattr__(name)

    @property
    def out_features(self) -> int:
        """``size * dim``, in that order."""
        return self.size * self.dim

    @on_host
    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Pool each set, giving ``(B, out_features)``.

        Args:
            x: Tokens ``(B, N, dim)``; stacked nodes ``(total, dim)``, with ``index``; or a feature
                map ``(B, dim, H, W)`` or ``(B, dim, D, H, W)``.
            index: ``(total,)``, the set of each node, in any order.
            mask: ``(B, N)`` or ``(B, *grid)``, boolean or integer; True on real members. The others
                may hold anything, even NaN.
            weights: One for each member, not negative. They are even by default.
            batch_size: The number of sets that ``index`` refers to; by default, up to its largest,
                which synchronizes with a GPU.
        """
        x, mask, weights = tensors((x, mask, weights))
        embedding = self.embedding
        self._check_input(x, index is not None, embedding)
        points = x
        if x.dim() > 3:
            points = x.flatten(2).mT
            mask, weights = _flattened("mask", mask, x), _flattened("weights", weights, x)
        is_asynchronous = has_asynchronous_kernel("entropic", x, embedding.settings.backend)
        if not is_asynchronous:  # both passes of a CPU kernel read contiguous rows: copy only once
            points = points.contiguous()
        extras = weights, mask, index, batch_size
        _, arguments = embedding._make_arguments(
            points, extras, is_pooling=True, synchronize=not is_asynchronous
        )
        pooled = dispatch.solve_flat(arguments, scale_features=False)
        return pooled if pooled.dtype == x.dtype else pooled.to(x.dtype)

    def _check_input(self, x: Tensor, indexed: bool, embedding: LOTEmbedding) -> None:
        if isinstance(x, (list, tuple, Measures)):
            raise TypeError(f"LOTPool takes one tensor, not a {type(x).__name__}. {RAGGED}")
        check_tensor("The input", x)
        if x.is_nested:
            raise ValueError(f"LOTPool takes no nested tensors. {RAGGED}")
        if embedding.log_mass or embedding.signed:
            raise ValueError("LOTPool has no log_mass and no signed. Append each set's size to it.")
        if not x.is_floating_point():
            raise ValueError(f"The features must be floats, not {x.dtype}.")
        if (
            x.dim() > 1
            and x.shape[1 if x.dim() > 3 else -1] == self.dim
            and indexed == (x.dim() == 2)
        ):
            return
        remedy = ""
        if indexed and x.dim() > 2:
            remedy = " If that is a mask, pass it as mask=mask."
        elif x.dim() == 3 and x.shape[1] == self.dim != x.shape[2]:
            remedy = " For a 1-D feature map, pass x.mT."
        elif x.dim() > 3 and x.shape[-1] == self.dim != x.shape[1]:
            remedy = " If the features come last, pass x.flatten(1, -2)."
        raise ValueError(
            f"LOTPool({self.dim}) cannot pool input of shape {tuple(x.shape)} "
            f"{'with' if indexed else 'without'} an index. Give tokens (B, N, {self.dim}), a "
            f"feature map (B, {self.dim}, H, W), or nodes (total, {self.dim}) and an index.{remedy}"
        )

    def extra_repr(self) -> str:
        """Its two sizes."""
        return f"dim={self.dim}, size={self.size}"


def _flattened(name: str, values: Tensor | None, x: Tensor) -> Tensor | None:
    """A value for each place of a feature map, as ``(B, N)``."""
    if values is None:
        return None
    check_tensor(name, values)
    shape = x.shape[0], *x.shape[2:]
    if values.shape not in (shape, (shape[0], 1, *shape[1:])):
        raise ValueError(
            f"{name} of shape {tuple(values.shape)} cannot go with a feature map of shape "
            f"{tuple(x.shape)}: give one value a place, {shape}."
        )
    return values.flatten(1)
