"""Draw samples for training, validation and testing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

Batch = tuple[Any, Tensor]


class Split(Dataset[Any]):
    """The rows ``index`` of a source that ``read`` turns into whole batches."""

    def __init__(self, read: Callable[[Tensor], Batch], index: Tensor) -> None:
        self.read, self.index = read, index

    def __len__(self) -> int:
        return len(self.index)

    def __getitems__(self, rows: Sequence[int]) -> Batch:
        return self.read(self.index[torch.from_numpy(np.array(rows, np.int64))])

    def __getitem__(self, row: int) -> Batch:
        return self.__getitems__([row])


def ranks_in_class(labels: Tensor, generator: torch.Generator) -> Tensor:
    """Number each class's members from 0, in random order."""
    order = torch.randperm(len(labels), generator=generator)
    ordered, index = labels[order].sort(stable=True)
    ranks = torch.empty_like(labels)
    ranks[order[index]] = torch.arange(len(labels)) - torch.searchsorted(ordered, ordered)
    return ranks


def _originals(marks: Tensor) -> tuple[Tensor, Tensor]:
    """The first sample with each fingerprint, in order; and each sample's place among those."""
    distinct, groups = marks.unique(return_inverse=True)
    rows = torch.arange(len(marks))
    firsts = rows.new_empty(len(distinct)).scatter_reduce_(
        0, groups, rows, "amin", include_self=False
    )
    return firsts[groups].unique(return_inverse=True)


def hold_out(labels: Tensor, marks: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Mark a random ``share`` of each class, but never all of one. Copies go together."""
    originals, places = _originals(marks)
    labels = labels[originals]
    counts = labels.bincount()
    held = (counts * share).round().clamp_min(share > 0).minimum(counts - 1)
    return (ranks_in_class(labels, generator) < held[labels])[places]


def folds(labels: Tensor, marks: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Deal the samples into folds, with each class or range of values spread over all of them."""
    originals, places = _originals(marks)
    if not 2 <= count <= len(originals):
        raise ValueError(
            f"Cross-validation needs from 2 folds to one for each of the {len(originals)} distinct "
            f"training samples, not {count}."
        )
    order = torch.randperm(len(originals), generator=generator)
    order = order[labels[originals][order].argsort(stable=True)]
    return (order.argsort() % count)[places]
