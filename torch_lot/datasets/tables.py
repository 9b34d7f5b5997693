"""Sources of clouds: a table for each sample, or one long table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..measures import Measures
from .columns import Choice, Cloud, Columns, find
from .folders import Listing
from .labels import labels_of, read_labels
from .source import Memo, Source, coded, fingerprint
from .spreadsheets import key, read_table


def measures_of(clouds: Sequence[Cloud]) -> Measures:
    """A ragged batch."""
    points = [torch.from_numpy(points) for points, _ in clouds]
    weights = [torch.from_numpy(weights) for _, weights in clouds if weights is not None]
    return Measures.from_list(points, weights or None)


class Tables(Source):
    """A subclass reads one cloud, and has ``columns``."""

    columns: Columns

    def read(self, rows: Tensor) -> Measures:
        """A batch of clouds, in the tables' units."""
        return measures_of([self.cloud(row) for row in rows.tolist()])

    def cloud(self, row: int) -> Cloud:
        """One sample's points and weights."""
        raise NotImplementedError

    def _fingerprint(self, row: int) -> int:
        """Programs save different numbers of digits, and people sort rows and move columns."""
        points, weights = self.cloud(row)
        values = points[:, np.argsort(self.columns.names)]
        values = values if weights is None else np.column_stack([values, weights])
        columns = np.sort(values.T.astype(np.float32) + np.float32(0))
        return fingerprint(columns, _pairing(values.astype(np.float32)))


def _pairing(values: np.ndarray) -> np.ndarray:
    """A checksum of which values share a row, whatever the rows' order."""
    bits = (values + np.float32(0)).view(np.uint32).astype(np.uint64)
    return (2 * bits + 1).prod(1).sum(keepdims=True)


class FileTables(Tables):
    """The files of a listing."""

    def __init__(
        self, listing: Listing, labels: Tensor, classes: list[str], choice: Choice
    ) -> None:
        super().__init__(labels, classes, listing.names, listing.root, listing.skipped)
        path, self._memo = self.path(self.first), Memo[Cloud]()
        self.columns = Columns.of(read_table(Path(path)), path, choice)
        if choice.names is None:
            rows = (labels >= 0).nonzero()[:, 0].tolist() or list(range(len(labels)))
            self.columns.check(lambda place: self.cloud(rows[place]), len(rows))

    def cloud(self, row: int) -> Cloud:
        """See :class:`Tables`."""
        return self._memo.get(row, self._read)

    def _read(self, row: int) -> tuple[Cloud, int]:
        cloud = self.columns.cloud(read_table(Path(self.path(row))), self.path(row))
        return cloud, sum(each.nbytes for each in cloud if each is not None)


class LongTable(Tables):
    """The samples of one table, which is held in memory."""

    def __init__(
        self, clouds: dict[Any, Cloud], columns: Columns, labels: Tensor, classes: list[str]
    ) -> None:
        super().__init__(labels, classes, list(clouds))
        self.columns, self._clouds = columns, list(clouds.values())

    def cloud(self, row: int) -> Cloud:
        """See :class:`Tables`."""
        return self._clouds[row]


def open_long_table(
    path: Path, choice: Choice, labels: Path | None, column: str | None, optional: bool
) -> LongTable:
    """Its labels are in a table of their own, or else in its ``column``, which may be optional."""
    sample, inside = str(choice.sample), column if labels is None else None
    table, where = read_table(path, text=[sample, inside or sample]), str(path)
    if optional and key(inside) not in map(key, table.columns):
        inside = None
    named = table.iloc[:, find(table, [sample, inside or sample], where)].copy()
    table[named.columns[0]] = named.iloc[:, 0].str.strip()
    if inside is not None and key(inside) in map(key, choice.names or ()):
        raise ValueError(f"{inside!r} holds the labels, so it cannot be among the columns.")
    if inside is not None:
        table = table.drop(columns=named.columns[1])
    columns = Columns.of(table, where, choice)
    clouds = columns.clouds(table, where)
    if choice.names is None:
        columns.check(list(clouds.values()).__getitem__, len(clouds))
    last, (points, _) = next(reversed(clouds.items()))
    if len(points) == 1 and key(last).rstrip(":") in ("total", "grand total", "sum"):
        raise ValueError(f"{path} ends with a row of totals, on line {table.index[-1]}: remove it.")
    texts: list[str | None] = [None] * len(clouds)
    if labels is not None:
        texts = read_labels(labels, column, list(clouds), are_files=False)
    elif inside is not None:
        texts = labels_of(named.drop_duplicates(), path, inside, list(clouds), are_files=False)
    return LongTable(clouds, columns, *coded(texts))
