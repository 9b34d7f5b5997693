"""Hand the rows of a batch to a kernel as they are stored, with no blocks and no padding."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...kernels.interface import RowStatus
from ...measures import Storage
from ..jit.threads import share

# Numba compiles module globals as constants, but not the attributes of a class.
SUCCESS, NEEDS_FALLBACK, EMPTY = RowStatus.SUCCESS, RowStatus.NEEDS_FALLBACK, RowStatus.EMPTY
CHUNK = 2**22  # numbers for each thread that are made contiguous, or converted, at a time
NUMPY = {torch.float32: np.float32, torch.float64: np.float64}

# Points (n, d) and weights (n,) of some rows; all rows' offsets; and the first of those rows. If
# there are fewer points than weights, the rows share them.
Chunk = tuple[ndarray, ndarray, ndarray, int]


def plain(tensor: Tensor, dtype: torch.dtype) -> ndarray:
    """A contiguous array of this type; a view if it can be."""
    given = tensor.dtype
    if given is dtype and tensor.is_contiguous():
        return tensor.numpy()
    if given is torch.float32 and tensor.is_contiguous():  # NumPy starts sooner
        return tensor.numpy().astype(NUMPY[dtype])
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous().numpy()


def get_buffer(gradient: Tensor | None, dtype: torch.dtype, *row_shape: int) -> ndarray:
    """Get an array ``(-1, *row_shape)`` of ``dtype`` for a kernel to write ``gradient`` to.

    It has no rows for None. It is a view if the dtype matches; otherwise use :func:`store_buffer`.
    """
    if gradient is None:
        return np.empty((0, *row_shape), NUMPY[dtype])
    array = gradient.numpy().reshape(-1, *row_shape)
    return array if gradient.dtype is dtype else np.empty(array.shape, NUMPY[dtype])


def store_buffer(gradient: Tensor | None, buffer: ndarray) -> None:
    """Copy the result of :func:`get_buffer` to ``gradient``, unless it is a view of it."""
    if gradient is not None and buffer.base is None:
        gradient.copy_(torch.from_numpy(buffer).view_as(gradient))


def offsets_of(storage: Storage) -> ndarray:
    """Where each row starts among the stored weights, and where the last ends."""
    if storage.offsets is not None:
        return storage.offsets.numpy()
    rows, length = storage.weights.shape
    return np.arange(0, rows * length + 1, length)


def _part(storage: Storage, offsets: ndarray, rows: range) -> tuple[Tensor, Tensor]:
    points, weights, ragged = storage
    if ragged is not None:
        own = slice(offsets[rows.start], offsets[rows.stop])
        return points[own], weights[own]
    own = slice(rows.start, rows.stop)
    return points if len(points) == 1 else points[own], weights[own]


def over_rows(
    kernel: Any,
    storage: Storage,
    dtypes: tuple[torch.dtype, torch.dtype],
    size: int,
    *arguments: Any,
    most: int | None = None,
) -> ndarray:
    """Run a kernel on each row; return the outcomes ``(B,)``.

    Args:
        kernel: For :func:`~torch_lot.solvers.jit.threads.share`. Its task takes a chunk and the
            outcomes, then the arguments.
        storage: The targets.
        dtypes: In which it takes their points and their weights.
        size: The reference's number of points.
        arguments: For the task.
        most: A cap on the number of threads.
    """
    (points, weights, ragged), count, stored = storage, storage.rows(), storage.weights.numel()
    offsets, outcomes, dim = offsets_of(storage), np.empty(count, np.int8), points.shape[-1]
    cost = (stored // count + 16) * (size + 8) * (1 + dim // 64)
    length = max(CHUNK * count // max(points.numel(), stored), 4) * torch.get_num_threads()
    for first in range(0, count, length):
        rows = range(first, min(first + length, count))
        if length < count or ragged is not None:
            points, weights = _part(storage, offsets, rows)
        stacked = plain(points, dtypes[0]).reshape(-1, dim)
        chunk = stacked, plain(weights, dtypes[1]).ravel(), offsets, first
        share(kernel, rows, cost, chunk, outcomes, *arguments, most=most)
    if weights.itemsize > dtypes[1].itemsize:  # a row's weights may all have been rounded to zero
        outcomes[outcomes == EMPTY] = NEEDS_FALLBACK
    return outcomes
