"""Make ``Measures`` of any input that users may give."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .measures import Measures
from .validation import check_tensor

MeasuresLike = Measures | Tensor | np.ndarray | Sequence[Tensor] | Sequence[np.ndarray]
EXTRA_NAMES = "weights", "mask", "index", "batch_size"
Extras = tuple[Any, Tensor | None, Tensor | None, int | None]  # the values of those


def tensors(x: Any) -> Any:
    """The same, with tensors in place of a NumPy array, or of those in a list."""
    if isinstance(x, (list, tuple)):
        return [each if isinstance(each, Tensor) else tensors(each) for each in x]
    if isinstance(x, np.ndarray):
        return torch.from_numpy(np.require(x, x.dtype.newbyteorder("="), ["C", "W"]))
    return x


def signals(x: Any, channels: int, cache_grid: bool = False) -> Any:
    """For a layer on a line: ``(B, channels, L)`` as measures. 1-D clouds are ``(B, N, 1)``."""
    is_signal = isinstance(x, Tensor) and x.dim() == 3 and x.shape[1] == channels and x.shape[2] > 1
    if not is_signal:
        return x
    return Measures._from_images_with_cache(x) if cache_grid else Measures.from_images(x)


def as_measures(
    x: MeasuresLike,
    weights: Tensor | Sequence[Tensor] | None = None,
    *,
    mask: Tensor | None = None,
    index: Tensor | None = None,
    batch_size: int | None = None,
) -> Measures:
    """Turn any accepted input into :class:`Measures`. NumPy arrays stand for tensors.

    Args:
        x: ``Measures``; clouds ``(B, N, d)``; a list of ``(n_i, d)`` clouds; ``(total, d)`` points
            with ``index``; images ``(B, C, H, W)``; or volumes ``(B, C, D, H, W)``.
        weights: One for each point of the clouds.
        mask: ``(B, N)``, True on the real points of ``(B, N, d)`` clouds.
        index: ``(total,)``, the row of each point.
        batch_size: The number of rows that ``index`` refers to.
    """
    return convert_to_measures(tensors(x), (weights, mask, index, batch_size))


def _check_extras(names: list[str], form: str, *allowed_names: str) -> None:
    for name in names:
        if name not in allowed_names:
            raise ValueError(f"{name} cannot be given with {form}.")


def convert_to_measures(
    x: MeasuresLike, extras: Extras, cache_grid: bool = False, synchronize: bool = True
) -> Measures:
    """Implement :func:`as_measures`.

    Args:
        x: The input, after :func:`tensors`.
        extras: Its weights, mask, index and batch size.
        cache_grid: Whether images may share their points with other calls. The caller must then
            neither modify nor expose the points.
        synchronize: Whether the host may read ``index``, to validate it and to skip its sort.
    """
    weights, mask, index, batch_size = extras
    names: list[str] = []
    if not (weights is None and mask is None and index is None and batch_size is None):
        names = [name for name, value in zip(EXTRA_NAMES, extras, strict=True) if value is not None]
        weights, mask, index = tensors((weights, mask, index))

    if isinstance(x, Measures):
        _check_extras(names, "Measures")
        return x
    if isinstance(x, (list, tuple)):
        _check_extras(names, "a list of clouds", "weights")
        return Measures.from_list(x, weights)
    check_tensor("The input", x)
    assert isinstance(x, Tensor)
    if x.is_nested:
        raise ValueError("Nested tensors are not supported: pass x.unbind(), a list of clouds.")
    if index is not None:
        _check_extras(names, "index", "weights", "index", "batch_size")
        return Measures._from_index(x, index, weights, batch_size, synchronize)
    if x.dim() > 3:
        _check_extras(names, "images, whose pixels are the weights")
        return Measures._from_images_with_cache(x) if cache_grid else Measures.from_images(x)
    if x.dim() < 3:
        raise ValueError(
            f"Input of shape {tuple(x.shape)} is not a batch. Give clouds as (B, N, d), one cloud "
            "as x[None], stacked clouds as (total, d) with index, images as (B, C, H, W), or "
            "signals as Measures.from_images(x[:, None])."
        )
    if x.dtype in (torch.uint8, torch.bool):
        raise ValueError(
            f"Input of shape {tuple(x.shape)} and type {x.dtype} looks like images. For images, "
            "add a channel axis, x[:, None], to make (B, 1, H, W); for points, call x.float()."
        )
    _check_extras(names, "(B, N, d) clouds", "weights", "mask")
    return Measures(x, weights, mask=mask)


def known_channels(x: Any) -> int | None:
    """The rows that make a sample, if ``x`` is images or was made from some by a module."""
    if isinstance(x, Measures):
        return x._channels
    return x.shape[1] if isinstance(x, (Tensor, np.ndarray)) and x.ndim > 3 else None


def channels_of(x: MeasuresLike, given: int | None) -> int:
    """The rows that make a sample: those that are known or given, or else one."""
    known = known_channels(x)
    if known is not None and given not in (None, known):
        raise ValueError(f"The input has {known} channel(s), not channels={given}.")
    return known or given or 1


def as_reference(reference: Measures | Tensor) -> Measures:
    """Accept ``Measures``, one ``(m, d)`` reference, or several as ``(R, m, d)``."""
    reference = tensors(reference)
    if isinstance(reference, Tensor) and reference.dim() in (2, 3):
        reference = Measures(reference if reference.dim() == 3 else reference[None])
    if not isinstance(reference, Measures) or len(reference) == 0:
        found = f"{type(reference).__name__} {getattr(reference, 'shape', '')}".strip()
        raise ValueError(
            f"The reference must be Measures with at least one row, or an (m, d) tensor, not "
            f"{found}. Try references.gaussian(70), references.template(images), "
            "or Measures.cat for several."
        )
    return reference
