"""Say what is wrong with a call, and with which sample."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import warn
from ..kernels.interface import Batch, Inputs
from ..measures import Measures, MeasuresLike
from ..measures.conversion import known_channels
from ..measures.validation import check_measures, refuse, row_name
from .method import Pair
from .settings import Settings

EXPLAINED = {
    "points": "the target's points",
    "weights": "weights or pixels",
    "reference_points": "the reference's points",
    "reference_weights": "the reference's weights",
    "blur": "the blur",
}


def _likely_remedy(shape: torch.Size, dim: int, channels: int, other_dim: str) -> str:
    """The calls that would fit a tensor to a ``dim``-D layer, if its shape suggests any."""
    remedies = []
    if len(shape) == 3:
        if dim == 1 and shape[2] > 1:
            remedies.append(f"channels={shape[1]} if these are signals")
        elif shape[1] == dim:
            remedies.append("x.mT if the points run along the last axis")
        if dim == 2 and shape[0] == channels and shape[2] > 3:
            remedies.append("x[None] if this is one image")
        elif dim == 2 and shape[2] > 3:
            remedies.append("x[:, None] if these are images")
        remedies.append(f"{other_dim.format(shape[2])} if these are clouds")
    else:
        if shape[-1] == channels or shape[-1] <= 4 < shape[1]:
            other = "" if shape[-1] == channels else f" and channels={shape[-1]}"
            remedies.append(f"x.movedim(-1, 1){other} if the channels come last")
        if shape[1] == dim or shape[1] > 4:
            other = "" if shape[1] == dim else f" and {other_dim.format(shape[1])}"
            remedies.append(f"x.flatten(2).mT{other} if this is a feature map to pool")
        if remedies and len(shape) - 2 == dim:
            remedies.append(f"channels={shape[1]}")
    return ", or ".join(remedies)


def check_shapes(x: MeasuresLike, measures: Measures, layer: Tensor, channels: int) -> None:
    """Refuse measures, made from ``x``, unfit for references ``(R, m, d)`` or slices ``(m, d)``."""
    dim = layer.shape[-1]
    found = known_channels(x) or (
        channels if isinstance(x, Measures) and len(x) % channels == 0 else 1
    )
    if measures.dim == dim and found == channels:
        return
    given = f"of shape {tuple(x.shape)}" if isinstance(x, Tensor) else repr(measures)
    clouds = f"clouds (B, N, {dim})" if channels == 1 else f"Measures with {channels} rows a sample"
    named = {
        1: f"signals (B, {channels}, L)",
        2: f"images (B, {channels}, H, W)",
        3: f"volumes (B, {channels}, D, H, W)",
    }
    forms = " or ".join([clouds, named[dim]]) if dim in named else clouds
    own, other_dim = f"a reference of shape {tuple(layer.shape[1:])}", "a {}-D reference"
    if layer.dim() == 2:
        own, other_dim = f"slices of dim={dim}", "dim={}"
    remedy = other_dim.format(measures.dim) if measures.dim != dim else f"channels={found}"
    if isinstance(x, Tensor):
        remedy = _likely_remedy(x.shape, dim, channels, other_dim) or remedy
    raise ValueError(
        f"Input {given} does not fit {own} with channels={channels}. Give {forms}; or use {remedy}."
    )


def check_derivatives(given: Inputs[bool], wanted: Sequence[bool]) -> None:
    """Refuse the derivatives that a method does not give."""
    for name, possible, asked in zip(Inputs._fields, given, wanted, strict=True):
        if asked and not possible:
            raise ValueError(
                f"Exact transport (blur=0) has no derivative for {EXPLAINED[name]}. Detach that "
                "input, or use a LOT embedding with a positive blur."
            )


def check_devices(batch: Batch) -> None:
    """Refuse targets and references that cannot be solved where they are."""
    if batch.targets.points.is_cpu and batch.references.points.is_cpu:
        return
    device, other = batch.targets.points.device, batch.references.points.device
    if device != other or device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(
            f"The input is on {device} and the reference on {other}: move both to one CPU, CUDA "
            "or MPS device with .to()."
        )


def marked(error: Tensor, pair: Pair, settings: Settings) -> Tensor:
    """A pair's errors, with NaN for each row that :func:`review` is to refuse."""
    target = pair.target.standard
    error = error.where(target.usable & pair.reference.standard.usable, torch.nan)
    if settings.on_empty == "zeros":
        error.masked_fill_((target.mass[:, 0] == 0) & target.sound, 0)
    return error


def review(batch: Batch, error: Tensor, settings: Settings) -> None:
    """Raise for bad input and warn of short solves. If all is well, read just one number back."""
    if error.numel() == 0 or error.max().item() <= settings.tol:
        return
    if batch.paired:
        for name, side in (("first", batch.targets), ("second", batch.references)):
            check_measures(side, f"The {name} batch's sample", channels=settings.channels)
    else:
        check_measures(batch.references, "Reference")
    worst = error.amax(1)
    if worst.isnan().any():
        row = int(worst.isnan().int().argmax())
        remedy = ' Pass on_empty="zeros" to embed empty measures as zeros.'
        refuse(row_name("Sample", row, settings.channels), *batch.targets.row(row), remedy)
    row, count = int(worst.argmax()), int((worst > settings.tol).sum())
    precision = ", use float64" if error.dtype == torch.float32 else ""
    exact = "wasserstein_distance" if batch.paired else "a LOTEmbedding with blur=0"
    warn(
        f"{row_name('Sample', row, settings.channels)} stopped at a marginal error of "
        f"{worst[row]:.2g}, above tol={settings.tol:g}, after max_iter={settings.max_iter} "
        f"iterations ({count} of {len(worst)} fell short). Raise max_iter, tol or blur{precision}, "
        f"or use {exact}."
    )


class Shortfall:
    """Gathers the rows whose derivatives fell short, to warn of them once."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.rows: set[int] = set()

    def note(self, pair: Pair, short: Tensor | None) -> None:
        """Take in a pair's marks ``(b,)``."""
        if short is not None:
            rows = torch.arange(self.batch.targets.rows(), device=short.device)
            self.rows.update(rows[pair.target.block.rows][short].tolist())

    def warn(self, settings: Settings) -> None:
        """Warn, if there is cause."""
        if self.rows:
            first = row_name("Sample", min(self.rows), settings.channels)
            warn(
                f"{first} has a derivative that did not "
                f"converge, even in float64 ({len(self.rows)} of {self.batch.targets.rows()} fell "
                "short). Raise the blur, or mask any point that is over 1e20 widths from the rest."
            )
