"""Batches of ragged point clouds, from any indexable data set."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..measures import Measures
from .splits import Batch


def collate_clouds(samples: Sequence[Any]) -> tuple[Measures, Tensor]:
    """A ``collate_fn`` for samples ``(points, label)`` or ``(points, weights, label)``.

    Points are ``(n, d)`` and weights ``(n,)``, as tensors or arrays. Nothing is padded. Samples
    that are just points, to be predicted, get the label -1.

    Example:
        >>> collate_clouds([(torch.rand(5, 3), 0), (torch.rand(9, 3), 1)])
        (Measures(2 rows of up to 9 points in 3-D, torch.float32), tensor([0, 1]))
    """
    samples = [(s, -1) if hasattr(s, "shape") else s for s in samples]
    if {len(s) if isinstance(s, tuple | list) else 0 for s in samples} not in ({2}, {3}):
        raise ValueError(
            "Every sample must be (points, label), or every one (points, weights, label)."
        )
    *columns, labels = (
        [torch.as_tensor(x) for x in column] for column in zip(*samples, strict=True)
    )
    return Measures.from_list(*columns), torch.stack(labels)


def read_clouds(dataset: Any, rows: Tensor) -> Batch:
    """Some of a data set's samples."""
    return collate_clouds([dataset[row] for row in rows.tolist()])
