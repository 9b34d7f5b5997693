"""Read images, clouds and counts from NumPy, SciPy and torch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..measures import Measures
from ..measures.conversion import tensors
from ..measures.validation import check_measures

CHUNK = 2**23  # coordinates that are gathered from a support at once


def tensor(values: Any) -> Tensor:
    """Without a copy, where that is possible."""
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"X must hold real numbers, not {array.dtype}. Give samples in a list.")
    return tensors(array)


def is_sparse(X: Any) -> bool:
    """In SciPy's way or in torch's."""
    return sparse.issparse(X) or (isinstance(X, Tensor) and X.layout != torch.strided)


def as_csr(X: Any) -> sparse.csr_array:
    """A matrix ``(B, N)`` of any kind."""
    if len(np.shape(X)) != 2:
        raise ValueError(f"Counts must have shape (B, N), not {tuple(np.shape(X))}.")
    if isinstance(X, Tensor) and is_sparse(X):
        entries = X.detach().cpu().to_sparse_coo().coalesce()
        return sparse.csr_array((entries.values().numpy(), entries.indices().numpy()), X.shape)
    return sparse.csr_array(X if sparse.issparse(X) else tensor(X).numpy())


def images(X: Any, shape: Sequence[int] | None) -> Tensor:
    """``(B, C, *grid)``, from flattened images of this shape, or from any whose form is plain."""
    x = tensor(as_csr(X).toarray() if is_sparse(X) else X)
    if shape is not None and x.shape[2:] != tuple(shape):
        if x.shape[1:].numel() != np.prod(shape):
            raise ValueError(f"X of shape {tuple(x.shape)} has no images of {shape}.")
        return x.reshape(len(x), 1, *shape)
    if shape is not None:
        return x
    if x.dim() == 3 and x.shape[1] == x.shape[2]:
        return x[:, None]
    if x.dim() > 3 and x.shape[-1] <= 4 < x.shape[1]:
        raise ValueError(
            f"X of shape {tuple(x.shape)} needs its channels first: np.moveaxis(X, -1, 1)."
        )
    if x.dim() > 3:
        return x
    raise ValueError(
        f"X of shape {tuple(x.shape)} could hold images or clouds. For images set image_shape, "
        "such as (28, 28), or (L,) for signals; for clouds pass list(X); for counts set support."
    )


def unpaired(item: Any) -> tuple[Any, Any]:
    """The points and the weights, or None, of one of a list's samples."""
    is_pair = isinstance(item, tuple | list) and len(item) == 2 and len(np.shape(item[0])) == 2
    return (item[0], item[1]) if is_pair else (item, None)


def clouds(pairs: Sequence[tuple[Any, Any]]) -> Measures:
    """A ragged batch."""
    weights = [tensor(each) for _, each in pairs if each is not None]
    return Measures.from_list([tensor(points) for points, _ in pairs], weights or None)


def check_plain(items: Sequence[Any]) -> None:
    """Refuse a list of equal squares, which may be images."""
    shapes = {np.shape(item) for item in items}
    if len(items) > 1 and len(shapes) == 1 and (shape := tuple(min(shapes))) == shape[::-1] > (3,):
        raise ValueError(
            f"X, a list of {shape} arrays, could hold images or clouds. For images set "
            "image_shape; for clouds pass torch_lot.Measures."
        )


class Counts:
    """Weights ``(B, N)`` on points ``(N, d)``. Only a few rows' points are gathered at once."""

    def __init__(self, X: Any, support: Any, allow_empty: bool) -> None:
        self.matrix, self.support = as_csr(X), tensor(support)
        if self.support.dim() != 2 or len(self.support) != self.matrix.shape[1]:
            raise ValueError(
                f"Counts of shape {self.matrix.shape} need a support of shape "
                f"({self.matrix.shape[1]}, d), not {tuple(self.support.shape)}."
            )
        flaws = 0 * self.support.sum(1, keepdim=True)
        check_measures(self._on(flaws, slice(None)).storage, allow_empty=allow_empty)

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __getitem__(self, rows: Any) -> Measures:
        return self._on(self.support, rows)

    def chunks(self) -> Iterator[Measures]:
        """All the rows, in order."""
        filled = self.matrix.indptr[:-1].astype(np.int64) * self.support.shape[1] // CHUNK
        for rows in np.split(np.arange(len(self)), np.flatnonzero(np.diff(filled)) + 1):
            yield self[rows]

    def _on(self, support: Tensor, rows: Any) -> Measures:
        entries = self.matrix[rows].tocoo()
        points, index = support[tensor(entries.col).long()], tensor(entries.row)
        return Measures.from_index(points, index, tensor(entries.data), batch_size=entries.shape[0])


def counts_of(measures: Measures, support: Any) -> sparse.csr_array:
    """Each point's weight, moved to the nearest point of the support."""
    from sklearn.metrics import pairwise_distances_argmin

    points, weights, support = (
        measures.points.numpy(),
        measures.weights.numpy(),
        np.asarray(support),
    )
    nearest = pairwise_distances_argmin(points.reshape(-1, measures.dim), support)
    rows = np.arange(len(points)).repeat(points.shape[1])
    return sparse.csr_array((weights.ravel(), (rows, nearest)), (len(points), len(support)))
