"""Take points from a table of pandas or polars, by the names of its columns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from .spreadsheets import key

Cloud = tuple[np.ndarray, np.ndarray | None]  # points (n, d) and weights (n,)
PROBES = 16  # samples in which columns are checked


def is_table(value: Any) -> bool:
    """Whether this is a data frame."""
    return hasattr(value, "columns")


def as_pandas(table: Any) -> pd.DataFrame:
    """A frame of pandas is left as it is."""
    if isinstance(table, pd.DataFrame):
        return table
    return pd.DataFrame({name: table[name].to_numpy() for name in table.columns})


def find(table: pd.DataFrame, names: Sequence[str], where: str) -> list[int]:
    """The place of each named column: as it is spelled, or else in another case or spacing."""
    spelled, keyed = dict[str, list[int]](), dict[str, list[int]]()
    wanted = set(names)
    for place, name in enumerate(table.columns):
        spelled.setdefault(str(name), []).append(place)
        if str(name) not in wanted:
            keyed.setdefault(key(name), []).append(place)
    found = [spelled.get(name) or keyed.get(key(name), []) for name in names]
    for name, places in zip(names, found, strict=True):
        if len(places) != 1:
            fault = "several columns" if places else "no column"
            raise ValueError(f"{where} has {fault} {name!r}. Its columns are {list(spelled)[:40]}.")
    return [place for (place,) in found]


def _numbers(column: pd.Series, where: str) -> np.ndarray:
    values = column
    if column.dtype.kind not in "biuf":
        texts = column.astype(str).str.strip()
        if column.attrs.get("decimal") == ",":
            texts = texts.str.replace(".", " . ").str.replace(",", ".")
        values = pd.to_numeric(texts, errors="coerce")
    numbers = values.to_numpy(np.float64, na_value=np.nan)
    if not (finite := np.isfinite(numbers)).all():
        row, cell = column.index[finite.argmin()], column.iloc[finite.argmin()]
        advice = "" if finite.any() else " To leave a column out, list the others in columns."
        raise ValueError(
            f"{where}, {column.index.name or 'row'} {row}: column {column.name!r} holds "
            f"{'nothing' if pd.isna(cell) else repr(str(cell))}, not a finite number.{advice}"
        )
    return numbers


def _counts_rows(name: str, values: np.ndarray) -> bool:
    steps = np.diff(values)
    if re.search(r"(\b|_)(time|event|index|id|row)(\b|_)", key(name)):
        return bool((steps >= 0).all() and steps.any())
    return bool((steps > 0).all() and (values % 1 == 0).all())


def _is_number(text: str) -> bool:
    return pd.notna(pd.to_numeric(text.replace(",", "."), errors="coerce"))


class Choice(NamedTuple):
    """The fields of :class:`Columns`, whose names may be left to a first table."""

    names: Sequence[str] | None
    weight: str | None
    sample: str | None
    chosen: bool


@dataclass(frozen=True)
class Columns:
    """Which columns make a cloud.

    Args:
        names: Those of the coordinates, in order.
        weight: That of the points' weights.
        sample: That which names each row's sample, in a long table.
        chosen: Whether the user listed ``names``. If not, any other column is an error.
    """

    names: tuple[str, ...]
    weight: str | None = None
    sample: str | None = None
    chosen: bool = False

    @classmethod
    def of(cls, table: pd.DataFrame, where: str, choice: Choice) -> Self:
        """The columns that are known, or else all that a first table has."""
        names, weight, sample, chosen = choice
        roles = [name for name in (weight, sample) if name is not None]
        if names is not None:
            listed = [*map(str, names), *roles]
            if isinstance(names, str) or not len(names) or len(set(listed)) < len(listed):
                raise ValueError(f"columns must list distinct coordinates, not {names!r}.")
            return cls(tuple(map(str, names)), weight, sample, chosen)
        found = _others(table, find(table, roles, where))
        if not found:
            raise ValueError(f"{where} has no column of coordinates.")
        header = [str(table.columns[place]) for place in found]
        default = header == [str(place) for place in range(len(header))]
        if table.index.name == "line" and not default and all(map(_is_number, header)):
            raise ValueError(
                f"{where} starts with the numbers {header[:5]}. Its first line must name the "
                "columns. If those are their names, list them in columns."
            )
        return cls(tuple(header), weight, sample)

    def check(self, cloud: Callable[[int], Cloud], count: int) -> None:
        """Refuse a column that nobody listed, if it could give a sample's label away."""
        rows = np.random.default_rng(0).permutation(count)[:PROBES].tolist()
        samples = [points for points, _ in map(cloud, rows) if len(points) >= 10]
        for place, name in enumerate(self.names if samples and not self.chosen else ()):
            columns = [points[:, place] for points in samples]
            if all(_counts_rows(name, each) for each in columns):
                fault = "counts the rows"
            elif not any(map(np.ptp, columns)) and len({each[0] for each in columns}) > 1:
                fault = "has one value in each sample, as a label or a name has"
            else:
                continue
            raise ValueError(
                f"Column {name!r} just {fault}. List the columns to use in columns, with or "
                "without it."
            )

    def places(self, table: pd.DataFrame, where: str) -> list[int]:
        """Where a table has the coordinates, and then any weights."""
        roles = [name for name in (self.weight, self.sample) if name is not None]
        places = find(table, [*self.names, *roles], where)
        if not self.chosen and (unknown := _others(table, places)):
            raise ValueError(
                f"{where} has a column {table.columns[unknown[0]]!r} that is not among "
                f"{list(self.names)[:40]}. Remove it, or list the columns to use in columns."
            )
        return places[: len(self.names) + (self.weight is not None)]

    def cloud(self, table: pd.DataFrame, where: str) -> Cloud:
        """A table's points and weights, in float64."""
        used = self.places(table, where)
        values = np.stack([_numbers(table.iloc[:, place], where) for place in used], 1)
        if self.weight is None:
            return values, None
        if values[:, -1].min(initial=0) < 0:
            raise ValueError(f"{where} has a negative weight in column {self.weight!r}.")
        return values[:, :-1], values[:, -1]

    def clouds(self, table: pd.DataFrame, where: str) -> dict[Any, Cloud]:
        """A long table's samples, in the order in which they first appear."""
        samples = table.iloc[:, find(table, [str(self.sample)], where)[0]]
        codes, names = pd.factorize(samples)
        if (codes < 0).any():
            row = f"{table.index.name or 'row'} {table.index[codes.argmin()]}"
            raise ValueError(f"{where}, {row}: column {self.sample!r} names no sample.")
        points, weights = self.cloud(table, where)
        groups = np.split(np.argsort(codes, stable=True), np.bincount(codes).cumsum()[:-1])
        return {
            name: (points[rows], None if weights is None else weights[rows])
            for name, rows in zip(names, groups, strict=True)
        }


def _others(table: pd.DataFrame, places: Sequence[int]) -> list[int]:
    """The remaining columns, less the row names that R and pandas save."""
    taken, index = set(places), ("", "Unnamed: 0")
    return [k for k, name in enumerate(table.columns) if k not in taken and name not in index]
