"""Labels from a table whose first column names the samples."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from torch import Tensor

from .columns import find
from .folders import Listing
from .source import coded
from .spreadsheets import key, read_table

MISSING = ("NA", "N/A", "n/a", "NaN", "nan", "#N/A", "<NA>", "NULL")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def _spellings(name: str, is_file: bool) -> list[str]:
    """With and without its folders and its extension."""
    if not is_file:
        return [name]
    steps = name.split("/")
    paths = ["/".join(steps[start:]) for start in range(len(steps))]
    return [*paths, *(re.sub(r"(\.nii)?\.\w+$", "", path) for path in paths)]


class _Index:
    """Finds the samples that a cell may name."""

    def __init__(self, names: Sequence[str], are_files: bool) -> None:
        self.exact, self.loose = dict[str, set[int]](), dict[str, set[int]]()
        for row, name in enumerate(names):
            for spelling in _spellings(name, are_files):
                self.exact.setdefault(spelling, set()).add(row)
                self.loose.setdefault(key(spelling), set()).add(row)
        self.are_files = are_files

    def rows(self, cell: str) -> set[int]:
        steps = cell.replace("\\", "/").split("/") if self.are_files else [cell]
        for start in range(len(steps)):  # a cell may hold a path from further up
            name = "/".join(steps[start:])
            for spelling in (name, name.removeprefix("'")):
                if rows := self.exact.get(spelling) or self.loose.get(key(spelling)):
                    return rows
        return set()


def _naming_column(
    table: pd.DataFrame, path: Path, label: str | None, cells: list[list[str]], index: _Index
) -> int:
    """The first that names the most samples. If files are numbered, so may a row's number."""
    named = [[index.rows(cell) for cell in column] for column in cells]
    counts = [len(set[int]().union(*rows)) for rows in named]
    if table.columns[0] == "" and len(cells) > 2 and 2 * counts[1] > counts[0]:
        return 1
    best = [k for k, count in enumerate(counts) if count == max(counts)]
    for other in best[1:] if len(cells) > 2 and max(counts) else ():
        if key(table.columns[other]) != key(label or "label") and named[other] != named[best[0]]:
            first, second = table.columns[[best[0], other]]
            raise ValueError(
                f"In {path}, {first!r} and {second!r} both name the samples: keep one."
            )
    return best[0]


def _label_column(table: pd.DataFrame, path: Path, names: int, wanted: str | None) -> int:
    if wanted is not None:
        return find(table, [wanted], str(path))[0]
    others = [k for k, name in enumerate(table.columns) if k != names and name]
    called = [k for k in others if key(table.columns[k]) == "label"]
    if len(others) != 1 and len(called) != 1:
        raise ValueError(
            f"{path} has the columns {list(table.columns)}. It needs one that names the samples "
            "and one of labels: set label_column to choose among more."
        )
    return (called or others)[0]


def read_labels(
    path: Path, column: str | None, names: Sequence[str], are_files: bool = True
) -> list[str | None]:
    """The text of each named sample's label, or None. A label without a sample is an error."""
    labels = labels_of(read_table(path, text=True), path, column, names, are_files)
    if not any(labels):
        raise ValueError(f"{path} gives no sample a label.")
    return labels


def labels_of(
    table: pd.DataFrame, path: Path, column: str | None, names: Sequence[str], are_files: bool
) -> list[str | None]:
    """The same, from that file's cells."""
    index = _Index(names, are_files)
    cells = [table.iloc[:, k].fillna("").str.strip().tolist() for k in range(table.shape[1])]
    naming = _naming_column(table, path, column, cells, index)
    if (header := table.columns[naming]) and index.rows(header) and column is None:
        raise ValueError(f"{path} starts with the sample {header!r}: it needs a header line.")
    texts = cells[_label_column(table, path, naming, column)]
    labels: list[str | None] = [None] * len(names)
    for line, cell, text in zip(table.index, cells[naming], texts, strict=True):
        if not text or text in MISSING:
            continue
        if table.attrs["decimal"] == "," and NUMBER.fullmatch(text.replace(",", ".")):
            text = text.replace(",", ".")
        text, rows = unicodedata.normalize("NFC", text), sorted(index.rows(cell))
        if len(rows) != 1:
            found = f"both {names[rows[0]]} and {names[rows[1]]}" if rows else "no sample"
            like = "" if rows else f" Samples have names like {names[0]!r}."
            raise ValueError(f"{path}, line {line}: {cell!r} names {found}.{like}")
        if labels[rows[0]] not in (None, text):
            raise ValueError(
                f"{path}, line {line}: {cell!r} has two labels, {labels[rows[0]]!r} and {text!r}."
            )
        labels[rows[0]] = text
    return labels


def are_measurements(texts: Sequence[str], samples: int, where: str) -> bool:
    """Whether labels with these distinct texts are numbers to predict, rather than classes."""
    numbers = [float(text) for text in texts if NUMBER.fullmatch(text)]
    many = len(texts) > max(samples / 2, 2)
    measured = many or any(number % 1 for number in numbers)
    if len(numbers) == len(texts) and (measured or len(texts) <= 20):
        return measured
    if len(numbers) == len(texts):
        fault = f"{len(texts)} whole numbers, which may be classes or measurements"
    elif many or (measured and 2 * len(numbers) > len(texts)):
        odd = next(text for text in texts if not NUMBER.fullmatch(text))
        fault = f"{len(texts)} different labels for {samples} samples, and {odd!r} is no number"
    else:
        return False
    raise ValueError(
        f'{where} has {fault}. Mend the labels, or set task to "classification" or "regression".'
    )


def numbers(texts: Sequence[str], where: str) -> list[float]:
    """The values of labels that must be numbers."""
    for text in texts:
        if not NUMBER.fullmatch(text):
            raise ValueError(f"Regression needs numbers, but {where} has the label {text!r}.")
    return [float(text) for text in texts]


def check_spellings(texts: Sequence[str], where: str) -> None:
    """Refuse two classes that are one word, typed in two ways."""
    seen: dict[str | float, str] = {}
    for text in texts:
        spelling = (
            float(text) if NUMBER.fullmatch(text) else " ".join(key(text).rstrip(".\0").split())
        )
        is_letter = len(text) == 1 and text.isalpha()  # "a" and "A" are different shapes
        if not is_letter and (first := seen.setdefault(spelling, text)) != text:
            raise ValueError(f"{where} has the labels {first!r} and {text!r}: use one spelling.")


def label_parts(
    parts: dict[str, Listing], path: Path | None, column: str | None
) -> dict[str, tuple[Tensor, list[str]]]:
    """The labels and classes of each part's files, from a table or else from their folders."""
    if path is None and column is not None:
        raise ValueError("label_column needs labels, the table that has that column.")
    if path is None:
        return {part: coded(listing.folders) for part, listing in parts.items()}
    try:
        texts = iter(read_labels(path, column, [x for each in parts.values() for x in each.names]))
    except ValueError as error:
        for name in parts["train"].skipped[:1]:
            error.add_note(f"Files of other types, such as {name}, are no samples.")
        raise
    return {part: coded([next(texts) for _ in listing.names]) for part, listing in parts.items()}
