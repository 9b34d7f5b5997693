"""Check the global memory accesses of one interpreted launch.

The interpreter runs a program as one thread, so it cannot observe a missing barrier. A launch that
never reads what it writes, and never writes an address from two programs, has no race to observe.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor


class MemoryAccessError(AssertionError):
    """A launch has a potential race, or an access out of bounds."""


@dataclass
class _Allocation:
    start: int
    is_read: np.ndarray  # for each element
    writers: np.ndarray  # the last program that wrote each element, or -1
    item_size: int


class MemoryChecker:
    """Records the loads and stores of one launch on its argument tensors."""

    def __init__(self, kernel_name: str, tensors: Iterable[Tensor]) -> None:
        self.kernel_name, self.allocations = kernel_name, {}
        for tensor in tensors:
            storage, item_size = tensor.untyped_storage(), tensor.element_size()
            if length := storage.nbytes() // item_size:
                flags = np.zeros(length, bool), np.full(length, -1)
                start = storage.data_ptr()
                self.allocations[start] = _Allocation(start, *flags, item_size)

    def _locate(self, addresses: np.ndarray) -> tuple[_Allocation, np.ndarray]:
        first = int(addresses.min())
        start = max((start for start in self.allocations if start <= first), default=None)
        if start is not None:
            allocation = self.allocations[start]
            indices = (addresses.astype(np.int64) - start) // allocation.item_size
            if indices.max() < len(allocation.is_read):
                return allocation, indices
        raise MemoryAccessError(f"{self.kernel_name} accesses memory outside its arguments.")

    def _refuse_overlap(self, has_overlap: bool) -> None:
        if has_overlap:
            raise MemoryAccessError(f"{self.kernel_name} reads global memory that it writes.")

    def record_load(self, addresses: np.ndarray) -> None:
        """Record the unmasked ``addresses`` of one load."""
        if addresses.size:
            allocation, indices = self._locate(addresses)
            self._refuse_overlap((allocation.writers[indices] >= 0).any())
            allocation.is_read[indices] = True

    def record_store(self, addresses: np.ndarray, program: int) -> None:
        """Record the unmasked ``addresses`` of one store by ``program``."""
        if addresses.size:
            allocation, indices = self._locate(addresses)
            self._refuse_overlap(allocation.is_read[indices].any())
            writers = allocation.writers[indices]
            if ((writers >= 0) & (writers != program)).any():
                raise MemoryAccessError(f"Two programs of {self.kernel_name} write one address.")
            allocation.writers[indices] = program
