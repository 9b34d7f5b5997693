"""Keep features in memory up to a budget, and on disk past it."""

import tempfile
import weakref
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

BUDGET = 2**28  # bytes


class Store:
    """Rows of features and their labels. Append them all, then read any.

    Features from a CUDA device stay there if all of them fit the budget. The file has no name, so
    it is deleted however the process ends. It is read, not mapped: mapped pages would count as this
    process's memory.
    """

    def __init__(self, budget: int = BUDGET) -> None:
        self.budget, self.width, self.dtype = budget, 0, torch.float32
        self._memory, self._labels, self._count = bytearray(), list[Tensor](), 0
        self._file: Any = None
        self._device_batches: list[Tensor] = []

    def __len__(self) -> int:
        return self._count

    def append(self, features: Tensor, labels: Tensor) -> None:
        """Add ``(B, width)`` features, and their ``(B, ...)`` labels."""
        if not self._count:
            self.width, self.dtype = features.shape[1], features.dtype
        features, is_on_host = features.detach(), self._count > 0 and not self._device_batches
        self._labels.append(labels.detach().to("cpu", copy=True))
        self._count += len(features)
        fits_budget = self._count * self.width * self.dtype.itemsize <= self.budget
        if features.is_cuda and fits_budget and not is_on_host:
            self._device_batches.append(features.to(self.dtype, copy=True))
            return
        batches, self._device_batches = [*self._device_batches, features], []
        for batch in batches:
            rows = batch.to("cpu", self.dtype).contiguous()
            self._memory += rows.view(-1).view(torch.uint8).numpy().data
        if self._file or len(self._memory) > self.budget:
            self._spill()

    def _spill(self) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            while self._memory:  # one write may take only a part
                del self._memory[: self._file.write(self._memory)]
        except OSError as error:
            cause = f"{error.strerror} for the features (TMPDIR chooses their folder)"
            raise OSError(error.errno, cause, tempfile.gettempdir()) from error

    @cached_property
    def labels(self) -> Tensor:
        """Those of all rows."""
        labels, self._labels = torch.cat(self._labels or [torch.empty(0)]), []
        return labels

    def read(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """The features and the labels of some rows."""
        labels = self.labels[rows]
        if len(self._device_batches) > 1:
            self._device_batches = [torch.cat(self._device_batches)]
        if self._device_batches:
            return self._device_batches[0][rows], labels
        if self._file is None:
            whole = torch.frombuffer(self._memory, dtype=self.dtype).view(-1, self.width)
            return whole[rows] if isinstance(rows, slice) else whole.index_select(0, rows), labels
        features = torch.empty(len(labels), self.width, dtype=self.dtype)
        raw = features.view(torch.uint8).numpy()
        runs = (
            [(rows.start, raw)] if isinstance(rows, slice) else zip(rows.tolist(), raw, strict=True)
        )
        for row, run in runs:
            self._file.seek(row * raw.shape[1])
            self._file.readinto(run)
        return features, labels
