"""Cut a batch into dense blocks of bounded size, so that solvers need not know how it is stored."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .storage import Storage, Window

Rows = slice | Tensor


class Block(NamedTuple):
    """Some rows of a batch, padded with weightless points to one length."""

    rows: Rows  # where they stand in the batch
    points: Tensor  # (b, n, d), or (1, n, d) if they share their points
    weights: Tensor  # (b, n)
    window: Window | None = None  # where ragged rows lie in their storage
    columns: Tensor | None = None  # (b, n): each point's place in its row, if some were dropped
    shared: bool = False  # whether its points are those of every row in the batch

    @classmethod
    def of(cls, storage: Storage, rows: Rows) -> "Block":
        """Read some rows."""
        points, weights = storage.points, storage.weights
        if storage.offsets is None:
            shared = len(points) == 1
            return cls(rows, points if shared else points[rows], weights[rows], shared=shared)
        assert isinstance(rows, Tensor)
        window = storage.window(rows)
        return cls(rows, window.read(points), window.read(weights), window)

    def weighty(self) -> "Block":
        """The same rows, without as many weightless points as all of them can spare."""
        columns, weights = weighty_columns(self.weights)
        if weights.shape == self.weights.shape:
            return self
        shared = len(self.points) == 1
        points = (
            self.points[0][columns] if shared else self.points.take_along_dim(columns[..., None], 1)
        )
        return Block(self.rows, points, weights, self.window, columns)

    def select(self, rows: Rows) -> "Block":
        """Some of its rows, to compute with. A single row is shared by all, and stays."""
        points, weights = (x if len(x) == 1 else x[rows] for x in (self.points, self.weights))
        return Block(rows, points, weights)

    def read(self, values: Tensor) -> Tensor:
        """Its part ``(b, n, ...)`` of a tensor that has an entry for each stored point."""
        assert self.columns is None
        return values[self.rows] if self.window is None else self.window.read(values)

    def add_to(self, total: Tensor, values: Tensor) -> None:
        """Add ``(b, n, ...)`` values to a tensor that has an entry for each stored point."""
        values = values.to(total.dtype)
        if self.window is not None:
            places, real = self.window
            if self.columns is not None:
                places, real = places.gather(1, self.columns), self.weights != 0
            total.index_add_(0, places[real], values[real])
        elif self.columns is not None:
            rows = torch.arange(len(total), device=total.device)[self.rows]
            total.index_put_((rows[:, None], self.columns), values, accumulate=True)
        else:
            total[self.rows] += values


def weighty_columns(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The places ``(b, k)`` of the points that have weight, and their weights, padded with 0."""
    if not weights.is_cpu:  # a sort, so that the host waits just once
        blank = weights == 0
        count = max(weights.shape[1] - int(blank.sum(1).min()), 1)
        places = blank.byte().argsort(dim=1, stable=True)[:, :count]
        return places * ~blank.gather(1, places), weights.gather(1, places)
    rows, columns = weights.nonzero(as_tuple=True)
    slots = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    shape = len(weights), int(slots.max()) + 1 if len(rows) else 1
    places = rows.new_zeros(shape).index_put_((rows, slots), columns)
    return places, weights.new_zeros(shape).index_put_((rows, slots), weights[rows, columns])


def rows_in_block(length: int, features: int, device: torch.device) -> int:
    """How many rows of ``length`` points fill a cache; more if threads would otherwise idle."""
    threads = torch.get_num_threads()
    most = (2**20 * min(threads, 16) if device.type == "cpu" else 2**25) // features
    rows = max(most // length, min(2 * threads, 8 * most // length), 1)
    return rows - rows % threads or rows


def alike_rows(
    sizes: Sequence[Sequence[int]], least: int, features: int, device: torch.device
) -> Iterator[Tensor]:
    """Group rows, largest first, so that padding at most doubles any of a row's sizes."""
    kinds = defaultdict(list)
    for row, own in enumerate(sizes):
        kinds[tuple((size // 32).bit_length() for size in own[1:])].append(row)
    for rows in kinds.values():
        rows.sort(key=lambda row: sizes[row][0])
        while rows:
            longest = sizes[rows[-1]]
            most, group = rows_in_block(max(sum(longest), least), features, device), [rows.pop()]
            while rows and len(group) < most and longest[0] <= 2 * sizes[rows[-1]][0] + 32:
                group.append(rows.pop())
            yield torch.tensor(group, device="cpu").to(device, non_blocking=True)


def blocks(
    storage: Storage, least: int, features: int | None = None, only: Tensor | None = None
) -> Iterator[Block]:
    """Cut up a batch.

    Args:
        storage: The batch.
        least: The least length to reckon a row at, such as the size of its reference.
        features: The numbers held for each point; its coordinates and weight by default.
        only: The numbers of the rows to take, in order; all of them by default.
    """
    device, features = storage.points.device, features or storage.points.shape[-1] + 1
    only = None if only is None or len(only) == storage.rows() else only
    if storage.offsets is None:
        count = rows_in_block(max(storage.weights.shape[1], least), features, device)
        runs = (slice(start, start + count) for start in range(0, storage.rows(), count))
        for rows in runs if only is None else only.split(count):
            yield Block.of(storage, rows)
    else:
        sizes = storage.offsets.diff().clamp_min(least)[:, None]
        sizes = sizes if only is None else sizes[only.to(sizes.device)]
        for group in alike_rows(sizes.tolist(), least, features, device):
            yield Block.of(storage, group if only is None else only[group])
