"""A data module for clouds that are saved as tables."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from ..datasets.columns import Choice
from ..datasets.folders import list_parts
from ..datasets.labels import label_parts
from ..datasets.spreadsheets import SUFFIXES
from ..datasets.tables import FileTables, Tables, open_long_table
from ..measures import Measures
from ..nn.moments.store import BUDGET
from .sourced import SourcedDataModule


class TableDataModule(SourcedDataModule):
    """Clouds from CSV files, with a row for each point. Columns are matched by name.

    Batches are ``(Measures, labels)``, in the tables' own units. A model scales the columns.

    Args:
        root: A folder with a table for each sample, or with ``sample_column``, one long table.
        labels: A CSV file whose first column names the samples: their files, with or without the
            extension. Without it, subfolders name the classes.
        label_column: The column of labels, if there are several. It may be in the long table.
        columns: The columns that are a point's coordinates. By default all are.
        sample_column: The column of a long table that names each row's sample.
        weight_column: The column of the points' weights. By default they are equal.
        task, classes, per_class, test_per_class, val_share, test_share, predict_split, batch_size,
            num_workers, seed, cache_bytes: As in :class:`ImageDataModule`.
    """

    sources: dict[str, Tables]  # type: ignore[assignment]

    def __init__(
        self,
        root: str,
        labels: str | None = None,
        *,
        label_column: str | None = None,
        columns: list[str] | None = None,
        sample_column: str | None = None,
        weight_column: str | None = None,
        task: str = "auto",
        classes: list[int | str] | None = None,
        per_class: int | None = None,
        test_per_class: int | None = None,
        val_share: float = 0.1,
        test_share: float = 0.2,
        predict_split: str = "test",
        batch_size: int | None = None,
        num_workers: int = 0,
        seed: int = 0,
        cache_bytes: int = BUDGET,
    ) -> None:
        super().__init__(batch_size, num_workers, cache_bytes)
        root, labels = str(root), labels and str(labels)
        columns = (
            columns if columns is None or isinstance(columns, str) else list(map(str, columns))
        )
        self.save_hyperparameters(logger=False)
        self._start()
        self.fixed = {"train", "val"}

    @property
    def columns(self) -> list[str]:
        """The names of the coordinates, in order."""
        return list(self.sources["train"].columns.names)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Lightning's hook."""
        super().load_state_dict(state)
        if "sources" in vars(self) and "columns" in state:
            own = self._learned()
            if own != {name: state[name] for name in own}:
                del self.sources

    def _learned(self) -> dict[str, Any]:
        found = self.sources["train"].columns
        return {"columns": self.columns, "weight_column": found.weight, "chosen": found.chosen}

    def _choice(self) -> Choice:
        given, trained = self.hparams, self._trained
        names, chosen = given["columns"], given["columns"] is not None
        if "columns" in trained:
            if chosen and sorted(names) != sorted(trained["columns"]):
                raise ValueError(f"The model's columns are {trained['columns']}, not {names}.")
            names, chosen = trained["columns"], chosen or trained["chosen"]
        weight = given["weight_column"] or trained.get("weight_column")
        return Choice(names, weight, given["sample_column"], chosen)

    def _open(self, root: Path) -> dict[str, Any]:
        choice, column = self._choice(), self.hparams["label_column"]
        if root.is_dir() and choice.sample is not None:
            raise ValueError(f"sample_column is for one long table, but {root} is a folder.")
        if root.is_file() and choice.sample is None and self._fitting:
            raise ValueError(f"{root} is one table: set sample_column, or give a folder of tables.")
        if choice.sample is not None:
            optional = bool(self._trained) and not self._fitting
            path = self._labels_file(root.parent)
            return {"train": open_long_table(root, choice, path, column, optional)}
        path = self._labels_file(root)
        parts = list_parts(root, SUFFIXES, but=path)
        labels = label_parts(parts, path, column)
        train = FileTables(parts["train"], *labels["train"], choice)
        same = Choice(train.columns.names, choice.weight, None, choice.chosen)
        others = {part: FileTables(parts[part], *labels[part], same) for part in list(parts)[1:]}
        return {"train": train} | others

    def _reader(self, split: str, part: str) -> Callable[[Tensor], Measures]:
        return self.sources[part].read

    def _default_batch_size(self) -> int:
        source = self.sources["train"]
        return self._batch_size(32, source.cloud(source.first)[0].size)

    def __str__(self) -> str:
        more = f" and {len(self.columns) - 30} more" * (len(self.columns) > 30)
        return f"Columns {self.columns[:30]}{more}. {super().__str__()}"
