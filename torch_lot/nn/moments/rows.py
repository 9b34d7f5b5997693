"""Features as blocks of rows, of which each process may hold a share."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import torch
from torch import Tensor, distributed

from ...measures.hosting import is_hosted
from ...measures.validation import check_tensor
from .store import Store

Block = tuple[Tensor, Tensor]  # features and labels
BLOCK, LONGEST = 2**21, 2048  # the most values and rows in a block


def checked(features: Tensor, labels: Tensor | None, width: int) -> Block:
    """Refuse a bad batch. Without labels, each row gets 0."""
    check_tensor("features", features)
    if features.dim() != 2 or features.shape[1] != width or len(features) == 0:
        raise ValueError(f"features must have shape (B > 0, {width}), not {tuple(features.shape)}.")
    if features.is_floating_point() and not all(end.isfinite() for end in features.aminmax()):
        raise ValueError("features hold a value that is not finite (NaN or inf).")
    labels = torch.zeros(len(features)) if labels is None else labels
    check_tensor("labels", labels)
    if labels.shape[:1] != features.shape[:1]:
        raise ValueError(
            f"There are {len(features)} samples, but labels of shape {tuple(labels.shape)}."
        )
    return features, labels


class Rows:
    """Iterating gives this process's blocks, in float64. Sums are over all processes if shared.

    Attributes:
        home, device: Where the features belong, and where they are summed.
        count: The number of rows in all processes.
        start: The number of rows in the processes before this one.
        labels: This process's.
    """

    def __init__(
        self,
        read: Callable[[slice | Tensor], Block],
        labels: Tensor,
        like: Tensor,
        device: torch.device,
        shared: bool = False,
    ) -> None:
        self._read, self.width, self.dtype, self.shared = read, like.shape[1], like.dtype, shared
        self.home, self.device = device, torch.device("cpu") if is_hosted(device) else device
        self.labels, self._steps = labels.to(self.device), list[Callable[..., Tensor]]()
        self._rank = distributed.get_rank() if shared else 0
        lengths = self.zeros(distributed.get_world_size() if shared else 1)
        lengths[self._rank] = len(labels)
        self._lengths = self.total(lengths).long().tolist()
        self.count, self.start = sum(self._lengths), sum(self._lengths[: self._rank])
        if not self.count:
            raise ValueError("There are no samples to fit.")

    @classmethod
    def of_tensors(cls, features: Tensor, labels: Tensor | None, width: int) -> Self:
        """One batch, which is not copied."""
        x, y = checked(features, labels, width)
        return cls(lambda rows: (x[rows], y[rows]), y, x, x.device)

    @classmethod
    def of_store(cls, store: Store, width: int, device: torch.device, shared: bool) -> Self:
        """What a store holds, which in one of several processes may be nothing."""
        like = torch.empty(0, width, dtype=store.dtype)
        return cls(store.read, store.labels, like, device, shared)

    @classmethod
    def of_batches(
        cls, batches: Iterable[Tensor | Block], width: int, device: torch.device, shared: bool
    ) -> Self:
        """Go through the batches once, and keep them in a store."""
        store = Store()
        for batch in batches:
            features, labels = batch if isinstance(batch, tuple | list) else (batch, None)
            store.append(*checked(features, labels, width))
            device = features.device if device.type == "cpu" else device
        return cls.of_store(store, width, device, shared)

    def then(self, step: Callable[[Tensor, Tensor], Tensor]) -> Self:
        """These rows after ``step(features, labels)``, which may work in place."""
        changed = copy.copy(self)
        changed._steps = [*self._steps, step]
        return changed

    def labelled(self, label: int) -> "Rows":
        """The rows that have one label. All processes must call this."""
        places = (self.labels == label).nonzero()[:, 0].cpu()
        like = torch.empty(0, self.width, dtype=self.dtype)
        labels = self.labels[places]
        own = Rows(lambda at: self._read(places[at]), labels, like, self.device, self.shared)
        own._steps = self._steps
        return own

    def zeros(self, *shape: int) -> Tensor:
        """The start of a sum."""
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    def total(self, own: Tensor) -> Tensor:
        """Sum a tensor over the processes, in place. All of them must call this."""
        if self.shared:
            distributed.all_reduce(own)
        return own

    def mean(self, of: Callable[[Tensor, Tensor], Tensor], *shape: int) -> Tensor:
        """The mean over all rows, given each block's sum ``of(features, labels)``."""
        own = self.zeros(*shape)
        for block in self:
            own += of(*block)
        return self.total(own).div_(self.count)

    def first(self) -> Tensor:
        """The first row of all. Sums taken about it make a constant's mean that constant."""
        owns = self.start == 0 and len(self.labels) > 0
        return self.total(self.at(slice(0, 1))[0][0] if owns else self.zeros(self.width))

    def at(self, places: slice | Tensor) -> Block:
        """Some of this process's rows."""
        if isinstance(places, Tensor) and not len(places):
            return self.zeros(0, self.width), self.labels[:0]
        features, labels = self._read(places)
        features, labels = (
            features.to(self.device).to(torch.float64, copy=True),
            labels.to(self.device),
        )
        for step in self._steps:
            features = step(features, labels)
        return features, labels

    def placed(self, after: int = 0) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """This process's blocks from row ``after`` of all rows, each with its place among them."""
        length, own = min(max(BLOCK // self.width, 1), LONGEST), len(self.labels)
        for start in range(max(after - self.start, 0), own, length):
            stop = min(start + length, own)
            yield slice(self.start + start, self.start + stop), *self.at(slice(start, stop))

    def __iter__(self) -> Iterator[Block]:
        return ((features, labels) for _, features, labels in self.placed())

    def everyones(self) -> Iterator[tuple[slice, Tensor]]:
        """The features of every process in turn, in large blocks, each with its place."""
        length, before = max(16 * BLOCK // self.width, 1), 0
        for rank, count in enumerate(self._lengths):
            for start in range(0, count, length):
                stop = min(start + length, count)
                own = rank == self._rank
                block = (
                    self.at(slice(start, stop))[0] if own else self.zeros(stop - start, self.width)
                )
                yield slice(before + start, before + stop), self.total(block)
            before += count
