"""Exact squared distances between many measures, a column at a time, with no row copied."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import Batch
from ..measures import Measures, Storage
from ..measures.modes import is_plain_eager
from ..ops import dispatch
from ..solvers.settings import Settings

EXACT_SETTINGS = Settings(blur=0)
MAX_SHARED_POINT_COUNT = 256


def compute_squared_distances(targets: Storage, points: Tensor, weights: Tensor) -> Tensor:
    """From each row to one measure, ``(m, d)`` and ``(m,)``, as ``(B,)`` in float64."""
    batch = Batch(targets, Storage(points[None], weights[None], None))
    arguments = dispatch.make_arguments(batch, torch.float64, EXACT_SETTINGS, problem="distance")
    return dispatch.solve(arguments).values[:, 0]


def try_shared_reference(pairs: Batch) -> Tensor | None:
    """Use the fused CPU kernel if small pairs share their second side. Otherwise return None."""
    first, (points, weights, offsets) = pairs.targets, pairs.references
    if (
        offsets is not None
        or not (points.is_cpu and is_plain_eager(first.points, points))
        or not len(weights)
    ):
        return None
    shared = len(points) == 1 and (len(weights) == 1 or weights.stride(0) == 0)
    if not shared or weights.shape[1] > min(MAX_SHARED_POINT_COUNT, 2 * first.weights.shape[-1]):
        return None
    with suppress(ValueError):  # the paired solver's error names the invalid sample's side
        return compute_squared_distances(first, points[0], weights[0])
    return None


class _SortedRows(NamedTuple):
    """Ragged rows, from the smallest up."""

    storage: Storage
    sizes: np.ndarray
    ranks: Tensor  # where each row of the batch went

    @classmethod
    def from_measures(cls, measures: Measures) -> "_SortedRows":
        """Zero-weight points are dropped, unless their weights are to have a gradient."""
        points, weights, offsets = measures.storage
        if not weights.requires_grad:
            measures = Measures.cat([measures.to(torch.float64)])
        elif offsets is None:
            ends = torch.arange(len(weights) + 1, device="cpu") * weights.shape[1]
            stacked = points.expand(len(weights), -1, -1).flatten(0, 1)
            measures = Measures._of(Storage(stacked, weights.flatten(), ends), points.dtype)
        assert measures.storage.offsets is not None
        sizes, order = measures.storage.offsets.diff().sort(stable=True)
        return cls(measures[order].storage, sizes.numpy(), order.argsort())

    def slice_from(self, start: int) -> Storage:
        """A view of the rows from ``start`` on."""
        points, weights, offsets = self.storage
        assert offsets is not None
        first = int(offsets[start])
        return Storage(points[first:], weights[first:], offsets[start:] - first)


def _compute_triangle(rows: _SortedRows, columns: _SortedRows, starts: np.ndarray) -> Tensor:
    """Compute each row's entries from its column in ``starts`` on. Earlier entries are zero."""
    lines, count = [], len(columns.sizes)
    for row, start in enumerate(starts.tolist()):
        lines.append(rows.storage.points.new_zeros(start, dtype=torch.float64))
        if start < count:
            lines.append(
                compute_squared_distances(columns.slice_from(start), *rows.storage.row(row))
            )
    return torch.cat(lines).view(len(starts), count)


def compute_squared_distance_matrix(first: Measures, second: Measures | None) -> Tensor:
    """The whole matrix. A large reference slows the pivots, so the smaller side plays that part."""
    rows = _SortedRows.from_measures(first)
    if second is None:
        upper = _compute_triangle(rows, rows, np.arange(len(first)) + 1)
        return (upper + upper.T)[rows.ranks][:, rows.ranks]
    columns = _SortedRows.from_measures(second)
    if len(first) > len(second):  # on a tie, make few long calls
        return _compute_both_triangles(columns, rows).T
    return _compute_both_triangles(rows, columns)


def _compute_both_triangles(rows: _SortedRows, columns: _SortedRows) -> Tensor:
    upper = _compute_triangle(rows, columns, columns.sizes.searchsorted(rows.sizes / 2))
    lower = _compute_triangle(columns, rows, rows.sizes.searchsorted(2 * columns.sizes, "right"))
    return (upper + lower.T)[rows.ranks][:, columns.ranks]
