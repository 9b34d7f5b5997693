"""Refuse bad input, naming the cause."""

from numbers import Integral

import torch
from torch import Tensor

from ..errors import EmptyMeasureError
from .storage import Storage


def _why_negative(weights: Tensor) -> str:
    values = weights.double()
    if -values.clamp_max(0).sum() < 0.15 * values.clamp_min(0).sum():
        return (
            "The negative part is small, like noise or the ringing of a bicubic or Lanczos resize: "
            "apply .clamp_min(0) to the weights or pixels. If it comes from transforms.Normalize, "
            "leave that out."
        )
    return (
        "If it comes from transforms.Normalize, leave that out. For a signed signal, an embedding "
        "has signed=True. End a network that makes pixels with a softplus."
    )


def refuse(name: str, points: Tensor, weights: Tensor, remedy: str = "") -> None:
    """Raise the error for a measure that cannot be solved. ``remedy`` is for an empty one."""
    if not weights.isfinite().all():
        raise ValueError(f"{name} has a weight or pixel that is not finite (NaN or inf).")
    if not points.isfinite().all():
        raise ValueError(f"{name} has a point that is not finite (NaN or inf).")
    if (weights < 0).any():
        raise ValueError(
            f"{name} has a negative weight or pixel ({weights.min().item():.3g}), but mass cannot "
            f"be negative. {_why_negative(weights)}"
        )
    if not weights.any():
        raise EmptyMeasureError(f"{name} is empty: it has no point or pixel with mass.{remedy}")
    raise ValueError(f"{name} has points so far apart that their distances are not finite.")


def has_values(tensor: Tensor) -> bool:
    """False for the meta and fake tensors that a model may be built on."""
    return torch.func.debug_unwrap(tensor).untyped_storage().device.type != "meta"


def row_name(name: str, row: int, channels: int) -> str:
    """Which sample a row belongs to, and which channel if there are several."""
    return f"{name} {row // channels}" + (f", channel {row % channels}," if channels > 1 else "")


def check_measures(
    storage: Storage, name: str = "Sample", allow_empty: bool = False, channels: int = 1
) -> None:
    """Refuse a batch in which any row is empty, negative or not finite."""
    points, weights = storage.points.detach(), storage.weights.detach()
    bad = ~(weights.isfinite() & (weights >= 0) & points.isfinite().all(-1))
    usable = storage.totals(bad.float()) == 0
    if not allow_empty:
        usable &= storage.counts() > 0
    if not usable.all():
        row = int(usable.int().argmin())
        refuse(row_name(name, row, channels), *storage.row(row))


def check_counts(**counts: int) -> None:
    """Refuse any argument that is not a positive integer."""
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}.")


def check_tensor(name: str, value: object) -> None:
    """Refuse anything but a tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, not {type(value).__name__}: use torch.as_tensor."
        )


def check_classes(labels: Tensor | None, count: int) -> None:
    """Refuse anything but ``(B,)`` whole numbers in ``range(count)``."""
    check_tensor("labels", labels)
    assert labels is not None
    if labels.dim() != 1:
        raise ValueError(f"Labels must have shape (B,), not {tuple(labels.shape)}.")
    if ((labels < 0) | (labels >= count) | (labels != labels.long())).any():
        raise ValueError(
            f"Labels must be integers below num_classes={count}, but they are {labels.dtype} from "
            f"{labels.min().item()} to {labels.max().item()}."
        )


def check_targets(labels: Tensor | None, count: int) -> None:
    """Refuse anything but finite numbers ``(B, count)``, or ``(B,)`` for one target."""
    check_tensor("labels", labels)
    assert labels is not None
    if labels.dim() not in (1, 2) or labels.shape[1:].numel() != count:
        raise ValueError(
            f"Labels for {count} target(s) must have shape (B, {count}), not {tuple(labels.shape)}."
        )
    if not labels.isfinite().all():
        raise ValueError("A label is not finite (NaN or inf).")
