"""One part of a data set: samples that have names and labels, and are read on demand."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

UNKNOWN = -1  # the label of a sample that has none
MEMO_BYTES = 2**28
RUN = 256  # samples that are fingerprinted together
Item = TypeVar("Item")


def fingerprint(*arrays: np.ndarray) -> int:
    """A number for these values and their shapes."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return int.from_bytes(digest.digest()[:7])


def coded(texts: Sequence[str | None]) -> tuple[Tensor, list[str]]:
    """Each text's place among the distinct ones, and those in sorted order."""
    classes = sorted({text for text in texts if text is not None})
    places: dict[str | None, int] = {text: place for place, text in enumerate(classes)}
    return torch.tensor([places.get(text, UNKNOWN) for text in texts], dtype=torch.int64), classes


class Memo(Generic[Item]):
    """Keeps decoded samples until they fill a budget, so that a small set is decoded once."""

    def __init__(self) -> None:
        self._items: dict[int, Item] = {}
        self._room = MEMO_BYTES

    def get(self, row: int, read: Callable[[int], tuple[Item, int]]) -> Item:
        """``read`` gives an item and its bytes."""
        if row in self._items:
            return self._items[row]
        item, size = read(row)
        if (size := size + 500) <= self._room:  # Python's own objects count too
            self._items[row], self._room = item, self._room - size
        return item


class Source:
    """A subclass reads the samples, and fingerprints them.

    Attributes:
        labels: ``(B,)``, places in ``classes``, or ``UNKNOWN``.
        classes: The labels' distinct texts.
        root, names: The folder, and each file's path in it, if the samples have names.
        skipped: The files in that folder that are not samples.
    """

    noun = "samples"

    def __init__(
        self,
        labels: Tensor,
        classes: list[str],
        names: Sequence[str] = (),
        root: Path | None = None,
        skipped: Sequence[str] = (),
    ) -> None:
        self.labels, self.classes = labels, classes
        self.names, self.root, self.skipped = names, root, skipped
        self._marks = np.full(len(labels), -1)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def first(self) -> int:
        """The first row that has a label, or else 0."""
        return int((self.labels >= 0).int().argmax())

    def name(self, row: int) -> str:
        """A sample's name within the data set, or else its place."""
        return self.names[row] if self.names else f"image {row}"

    def path(self, row: int) -> str:
        """The same, with its folder."""
        return self.name(row) if self.root is None else str(self.root / self.name(row))

    def fingerprints(self, rows: Tensor) -> Tensor:
        """A number for each sample's values, which survives renaming and saving again."""
        places = rows.numpy()
        unknown = places[self._marks[places] < 0]
        for start in range(0, len(unknown), RUN):
            run = unknown[start : start + RUN]
            self._marks[run] = self._fingerprints(run)
        return torch.from_numpy(self._marks[places])

    def _fingerprints(self, rows: np.ndarray) -> list[int]:
        return [self._fingerprint(row) for row in rows.tolist()]

    def _fingerprint(self, row: int) -> int:
        raise NotImplementedError
