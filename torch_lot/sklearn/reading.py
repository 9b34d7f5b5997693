"""Tell which form ``X`` has, and read it."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..datasets.columns import Choice, Columns, as_pandas, is_table
from ..measures import Measures
from ..measures.background import foreground
from . import arrays


class Read(NamedTuple):
    """``X``, as the layer takes it."""

    form: str  # "images", "counts", "clouds", "measures", "tables" or "long"
    x: Any
    samples: list[Any] | None = None  # their names in a long table


def is_list(X: Any) -> bool:
    """Whether it holds one object for each sample."""
    return isinstance(X, list | tuple) or getattr(X, "dtype", None) == np.dtype(object)


def _named(columns: Columns, row: int, table: Any, weights: Any) -> tuple[Any, Any]:
    """A table of a list needs no sample column, and one that is paired needs no weight column."""
    table = as_pandas(table).drop(columns=columns.sample or [], errors="ignore")
    if weights is not None and columns.weight in table:
        raise ValueError(f"Sample {row} has weights both beside it and in {columns.weight!r}.")
    own = Columns(columns.names, columns.weight if weights is None else None, None, columns.chosen)
    points, found = own.cloud(table, f"Sample {row}")
    return points, found if weights is None else weights


class Reading:
    """The part of :class:`LOTTransformer` that reads, by these of its parameters."""

    image_shape: tuple[int, ...] | None
    remove_background: bool
    columns: Sequence[str] | None
    sample_column: str | None
    weight_column: str | None
    support: Any
    on_empty: str

    def _learn_columns(self, X: Any) -> None:
        flat = self.image_shape is not None or self.support is not None
        first = X if is_table(X) else None
        if is_list(X) and len(X) and not flat:
            first = arrays.unpaired(next(iter(X)))[0]
        choice = Choice(
            self.columns, self.weight_column, self.sample_column, self.columns is not None
        )
        self._columns: Columns | None = None
        if flat and not is_list(X) and len(shape := np.shape(X)) == 2:
            self.n_features_in_ = shape[1]
        if any(each is not None for each in choice[:3]) and not is_table(first):
            raise ValueError("columns, sample_column and weight_column need X to hold tables.")
        if is_table(first):
            table = as_pandas(first)
            self._columns, self.n_features_in_ = Columns.of(table, "X", choice), table.shape[1]
            if all(isinstance(name, str) for name in table.columns):
                self.feature_names_in_ = np.array(table.columns, dtype=object)

    def _read(self, X: Any) -> Read:
        flat = self.image_shape is not None or self.support is not None
        if flat and is_table(X) and self._columns is not None:
            X = as_pandas(X).iloc[:, self._columns.places(as_pandas(X), "X")]
        elif flat or not (is_list(X) or isinstance(X, Measures)):
            self._note_names(is_table(X))
        if self.support is not None and self.image_shape is not None:
            raise ValueError("Set image_shape for images, or support for counts, but not both.")
        if self.support is not None:
            read = Read("counts", arrays.Counts(X, self.support, self.on_empty == "zeros"))
        elif flat or not (is_table(X) or is_list(X) or isinstance(X, Measures)):
            read = Read("images", self._images(X))
        else:
            read = self._clouds(X)
        if self.remove_background and read.form != "images":
            raise ValueError(f"remove_background is for images, but X holds {read.form}.")
        return read

    def _images(self, X: Any) -> Tensor:
        images = arrays.images(X, self.image_shape)
        if not self.remove_background:
            return images
        floats = images if images.dtype == torch.float64 else images.float()
        return torch.cat([foreground(each).mass for each in floats.split(1024)])

    def _clouds(self, X: Any) -> Read:
        columns = self._columns
        if is_table(X):
            if columns is None or columns.sample is None:
                raise ValueError(
                    "X is one table. Set sample_column if it holds the points of many samples, "
                    "image_shape if each row is an image, or support if it holds counts; or pass "
                    "a list of tables."
                )
            clouds = columns.clouds(as_pandas(X), "X")
            return Read("long", arrays.clouds(list(clouds.values())), list(clouds))
        items = [X] if isinstance(X, Measures) else list(X)
        if items and all(isinstance(item, Measures) for item in items):
            self._note_names(False)
            return Read("measures", items[0] if len(items) == 1 else Measures.cat(items))
        pairs = [arrays.unpaired(item) for item in items]
        named = [is_table(points) for points, _ in pairs]
        if any(named) != all(named) and pairs:
            raise ValueError(
                f"Sample {named.index(not named[0])} and sample 0 are not both tables."
            )
        self._note_names(any(named))
        if columns is not None and any(named):
            pairs = [_named(columns, k, *pair) for k, pair in enumerate(pairs)]
            return Read("tables", arrays.clouds(pairs))
        if all(weights is None for _, weights in pairs):
            arrays.check_plain(items)
        return Read("clouds", arrays.clouds(pairs))

    def _note_names(self, named: bool) -> None:
        """Warn, as scikit-learn's own estimators do, where columns can go only by position."""
        if hasattr(self, "feature_names_in_") and not named:
            fault = "X does not have valid feature names, but LOTTransformer was fitted with"
        elif self._columns is None and named:
            fault = "X has feature names, but LOTTransformer was fitted without"
        else:
            return
        warnings.warn(f"{fault} feature names", stacklevel=2)
