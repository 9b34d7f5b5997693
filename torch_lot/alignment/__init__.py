"""Take shifts, scalings, shears or rotations out of measures. Only the points move."""

import torch

from ..measures import Measures, Storage
from ..measures.modes import is_plain_eager
from ..measures.precision import full_precision
from ..measures.validation import check_measures
from . import moments
from .rotation import rotations

KINDS = ("shift", "scale", "shear", "rotation")


def check_kind(kind: str, turns: bool) -> None:
    """Refuse an unknown kind, and the options that only a rotation has if ``turns`` gives any."""
    if kind not in KINDS:
        raise ValueError(f"The alignment must be one of {list(KINDS)}, not {kind!r}.")
    if turns and kind != "rotation":
        raise ValueError(f'A reference and reflections are for "rotation", not for {kind!r}.')


def by_sample(measures: Measures, channels: int) -> Storage:
    """A row for each sample, with the mass of all its channels, whatever its sign."""
    if len(measures) % channels:
        raise ValueError(f"{measures} cannot be samples of {channels} channels each.")
    points, weights, offsets = measures.storage
    points = points.to(measures.dtype)
    weights = weights.to(torch.promote_types(weights.dtype, measures.dtype)).abs()
    if offsets is not None:
        return Storage(points, weights, offsets[::channels].contiguous())
    weights = weights.unflatten(0, (len(measures) // channels, channels))
    if len(points) == 1:
        return Storage(points, weights.sum(1), None)
    weights = weights.flatten(1)
    return Storage(points.reshape(*weights.shape, measures.dim), weights, None)


def aligned(
    measures: Measures, kind: str, channels: int, reference: Measures | None, reflections: bool
) -> Measures:
    """See :class:`~torch_lot.Align`."""
    samples = by_sample(measures, channels)
    points, suspect = moments.normalised(samples, kind)
    if ((is_plain_eager(suspect) and suspect.is_cpu) or reference is not None) and suspect.any():
        check_measures(samples, allow_empty=True)
    if reference is not None:
        with full_precision(points.device):
            turns = rotations(samples._replace(points=points).detach(), reference, reflections)
            points = _turned(points, samples, turns.to(points.dtype))
    _, weights, offsets = measures.storage
    if offsets is None and len(measures.storage.points) == 1:
        points = points[:, None].expand(-1, channels, -1, -1)
    storage = Storage(points.reshape(*weights.shape, measures.dim), weights, offsets)
    return measures._with(storage)._in_samples(channels)


def _turned(points: torch.Tensor, samples: Storage, turns: torch.Tensor) -> torch.Tensor:
    if samples.offsets is None:
        return points @ turns.mT
    *rows, spare = points.tensor_split(samples.offsets[1:].tolist())
    return torch.cat([*(row @ turn.T for row, turn in zip(rows, turns, strict=True)), spare])
