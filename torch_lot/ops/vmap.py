"""Run a solve or a derivative under ``torch.func.vmap``, as one larger batch where possible."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..measures import Storage
from .arguments import SolveArguments

Function = Callable[..., tuple[Tensor, ...]]


def _move_mapped_dim_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _concatenate_batches(storage: Storage, dims: Storage, size: int) -> Storage:
    """Concatenate the ``size`` batches. ``dims`` holds each tensor's mapped dimension or None."""
    point_dim: Any = dims.points
    weight_dim: Any = dims.weights
    points = _move_mapped_dim_first(storage.points, point_dim, size)
    weights = _move_mapped_dim_first(storage.weights, weight_dim, size)
    if storage.offsets is not None:
        starts = torch.arange(size, device=storage.offsets.device)[:, None] * weights.shape[1]
        ends = (storage.offsets[1:] + starts).flatten()
        offsets = torch.cat([storage.offsets[:1], ends])
        return Storage(points.flatten(0, 1), weights.flatten(0, 1), offsets)
    if point_dim is None and len(storage.points) == 1:  # a grid stays shared
        return Storage(storage.points, weights.flatten(0, 1), None)
    return Storage(points.expand(*weights.shape, -1).flatten(0, 1), weights.flatten(0, 1), None)


def run_sequentially(
    function: Function, size: int, dims: tuple[Any, ...], flat: tuple[Any, ...]
) -> tuple[Tensor, ...]:
    """Call ``function`` for each index of the mapped dimension, and stack its results."""

    def select_arguments(index: int) -> list[Any]:
        pairs = zip(flat, dims, strict=True)
        return [value.select(dim, index) if isinstance(dim, int) else value for value, dim in pairs]

    results = [function(*select_arguments(index)) for index in range(size)]
    return tuple(torch.stack(field) for field in zip(*results, strict=True))


def run_batched(
    function: Function, size: int, dims: tuple[Any, ...], flat: tuple[Any, ...]
) -> tuple[Tensor, ...]:
    """Map a function of flat arguments, and of tensors in the batch's layout, over ``dims``."""
    arguments, remainder = SolveArguments.unflatten(flat)
    argument_dims, remainder_dims = SolveArguments.unflatten(dims)
    shared_dims = [argument_dims.blur, argument_dims.offsets, argument_dims.reference_offsets]
    if not arguments.paired:
        shared_dims += [argument_dims.reference_points, argument_dims.reference_weights]
    if any(dim is not None for dim in shared_dims):
        return run_sequentially(function, size, dims, flat)
    batch, batch_dims = arguments.get_batch(), argument_dims.get_batch()
    targets = _concatenate_batches(batch.targets, batch_dims.targets, size)
    references = batch.references
    if arguments.paired:
        references = _concatenate_batches(references, batch_dims.references, size)
    concatenated = [
        _move_mapped_dim_first(x, dim, size).flatten(0, 1) if isinstance(x, Tensor) else x
        for x, dim in zip(remainder, remainder_dims, strict=True)
    ]
    results = function(*arguments.replace_measures(targets, references).flatten(), *concatenated)
    return tuple(result.unflatten(0, (size, len(result) // size)) for result in results)
