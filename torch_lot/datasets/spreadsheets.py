"""Read and write CSV files as Excel, R and pandas do."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

SUFFIXES = (".csv", ".tsv", ".txt")
PLAIN_NUMBER = re.compile(r"0|-?(0(?=\.)|[1-9]\d{0,10})(\.\d{0,3}[1-9])?")
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r']")
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
CONVERTED = re.compile(
    rf"[\s$(]*[.,]?\d[\d\s.,:/%)-]*(e[+-]?\d+|[ap]m)?|\d*[ -]?{MONTH}[ -]?\d+|\d+[ -]?{MONTH}"
    r"|true|false",
    re.IGNORECASE,
)


def key(name: object) -> str:
    """What is left of a name without its case, its outer spaces and its accents' encoding."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def _header(path: Path, file: IO[str]) -> tuple[list[str], str, int]:
    """The names of the columns, the delimiter, and the number of the header's line."""
    lines = enumerate(iter(file.readline, ""), 1)
    number, line = next(((k, text) for k, text in lines if text.strip(",;\t\r\n ")), (0, ""))
    if not number:
        raise ValueError(f"{path} is empty.")
    while line.count('"') % 2 and (more := file.readline()):  # a name with a line break in it
        line += more
    bare, spaced = re.sub(r'"[^"]*"', "", line), '" "' in line  # as R's write.table leaves it
    delimiter = next((each for each in "\t;," if each in bare), " " if spaced else ",")
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    names = ["" if re.fullmatch(r"Unnamed: \d+", name) else name.strip() for name in names]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]!r}, on line {number}.")
    return names, delimiter, number


def _decimal(path: Path, start: str, delimiter: str) -> str:
    """The decimal mark. A cell that has the other one is then text, which is refused."""
    commas = re.findall(rf'(?m)(?:^|{delimiter})[ "]*(-?\d*,\d+)(?=[eE"\s;]|$)', start)
    if delimiter == "," or not commas:
        return "."
    if delimiter == "\t" and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", each) for each in commas):
        raise ValueError(
            f"{path} has {commas[0]!r}, whose comma may mark decimals or thousands. Save it with "
            "decimal points, and no thousands separators."
        )
    return ","


def read_table(path: Path, text: Sequence[str] | bool = ()) -> pd.DataFrame:
    """A file's rows, indexed by their lines. Columns without a name are called ``""``.

    Args:
        path: UTF-8, with commas, semicolons or tabs, and the columns' names on its first line.
        text: The columns to keep as text, or True for all.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            names, delimiter, line = _header(path, file)
            start, first = file.tell(), file.read(2**16)
            file.seek(start)
            decimal = _decimal(path, first, delimiter)
            cells = next(filter(None, csv.reader(first.splitlines(), delimiter=delimiter)), [])
            if len(cells) == len(names) + 1 and cells[-1].strip() and len(names) > 1:
                names = ["", *names]  # R's write.table gives its row names no header
            if len(cells) > len(names) and any(map(str.strip, cells[len(names) :])):
                raise ValueError(
                    f"{path} has {len(cells)} cells in a row, but line {line} names only {names}. "
                    "The first line must name every column: remove any title above it."
                )
            names += [""] * (len(cells) - len(names))
            kept = {key(name) for name in text} if isinstance(text, Sequence) else None
            table = pd.read_csv(
                file,
                sep=delimiter,
                decimal=decimal,
                names=range(len(names)),
                dtype={k: str for k, name in enumerate(names) if kept is None or key(name) in kept},
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
            )
    except UnicodeDecodeError as error:
        raise ValueError(f'{path} is not UTF-8 text. In Excel, save it as "CSV UTF-8".') from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(
            f"{path} has a row that does not fit its header. Remove any title above that. "
            f"Counting lines from below it: {str(error).strip()}"
        ) from error
    table.columns, table.index = names, pd.RangeIndex(line + 1, line + 1 + len(table), name="line")
    filled = table.notna()
    table = table.loc[filled.any(axis=1), filled.any().to_numpy() | (table.columns != "")]
    if table.empty:
        raise ValueError(f"{path} has no rows below its header.")
    if np.diff(table.columns == "", prepend=True).sum() != 1:  # only row names come without
        raise ValueError(
            f"{path} has a column without a name on line {line}. The first line must name every "
            "column: remove any title above it."
        )
    table.attrs["decimal"] = decimal
    return table


def as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would run, or turn into something else."""
    changed = FORMULA.match(name) or CONVERTED.fullmatch(name)
    return f"'{name}" if changed and not PLAIN_NUMBER.fullmatch(name) else name


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], texts: Iterable[str]
) -> None:
    """Write a file that appears whole or not at all. Strings stay text in a spreadsheet.

    Excel needs a byte-order mark to read UTF-8, so there is one if any of ``texts`` needs it.
    """
    plain = all(text.isascii() for group in (header, texts) for text in group)
    draft = path.with_suffix(".draft")
    encoding = "utf-8" if plain else "utf-8-sig"
    with draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text, header))
        writer.writerows([as_text(x) if isinstance(x, str) else x for x in row] for row in rows)
    draft.replace(path)
