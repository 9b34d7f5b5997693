"""Signed signals, as a positive and a negative measure."""

import torch
from torch import Tensor

from .modes import can_synchronize
from .storage import Storage


def _twice(values: Tensor, others: Tensor, channels: int) -> Tensor:
    """Each sample's rows of ``values``, and then its rows of ``others``."""
    both = [each.unflatten(0, (len(each) // channels, channels)) for each in (values, others)]
    return torch.cat(both, 1).flatten(0, 1)


def split(storage: Storage, channels: int) -> Storage:
    """Twice the rows: a sample's positive parts, and then its negative ones. NaN is in both."""
    points, weights, offsets = storage
    weights = weights if weights.is_floating_point() else weights.double()
    above, below = weights.relu(), (-weights).relu()
    if offsets is None:
        points = points if len(points) == 1 else _twice(points, points, channels)
        return Storage(points, _twice(above, below, channels), None)
    sizes, bounds = offsets.diff(), offsets[::channels].contiguous()
    ends = _twice(sizes, sizes, channels).cumsum(0)
    samples = Storage(points, weights, bounds)
    places = torch.arange(len(weights), device=weights.device)
    first, second = (places + samples.per_point(x.to(places)) for x in (bounds[:-1], bounds[1:]))
    if can_synchronize() and bounds[-1] == 0:  # the one stored point is in no row
        return Storage(points, above, torch.cat([offsets[:1], ends]))
    order = torch.cat([first, second]).argsort()
    points, weights = torch.cat([points, points])[order], torch.cat([above, below])[order]
    return Storage(points, weights, torch.cat([offsets[:1], ends]))


def joined(parts: Storage, channels: int) -> Storage:
    """Undo :func:`split` on dense rows. Each has its positive points, and then its negative."""
    (_, count, dim), (points, weights, _) = parts.points.shape, parts
    points = points.view(-1, 2, channels, count, dim).transpose(1, 2)
    weights = weights.view(-1, 2, channels, count).transpose(1, 2) * weights.new_tensor([[1], [-1]])
    return Storage(points.reshape(-1, 2 * count, dim), weights.reshape(-1, 2 * count), None)


def halves(storage: Storage) -> tuple[Storage, Storage]:
    """The positive and the negative parts of :func:`joined` rows, or of ragged signed ones."""
    if storage.offsets is not None:
        positive, negative = storage.weights.relu(), (-storage.weights).relu()
        return storage._replace(weights=positive), storage._replace(weights=negative)
    points, (above, below) = storage.points.chunk(2, 1), storage.weights.chunk(2, 1)
    return Storage(points[0], above, None), Storage(points[1], -below, None)
