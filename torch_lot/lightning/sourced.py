"""A base for data modules that open a data set, and divide it themselves."""

import copy
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..datasets import classes
from ..datasets.labels import are_measurements, check_spellings, numbers
from ..datasets.partition import SPLITS, Partition, Plan, labelled
from ..datasets.source import Source
from ..datasets.splits import Batch, Split
from ..errors import EmptyMeasureError
from ..measures import as_measures
from .data import SplitDataModule

TASKS = ("classification", "regression")
BATCH_VALUES = 2**24  # the most numbers in a batch of the default size


def _read(reader: Callable[[Tensor], Any], labels: Tensor, rows: Tensor) -> Batch:
    return reader(rows), labels[rows]


class SourcedDataModule(SplitDataModule):
    """A subclass saves its arguments as ``hparams``, opens its sources, and reads them.

    Lightning restores a checkpoint after ``setup``, so all that follows from what a model was
    trained on is worked out on first use.
    """

    _derived: tuple[str, ...] = ("task", "classes", "partition", "splits", "_state")

    def _start(self) -> None:
        given = self.hparams
        if given["predict_split"] not in (*SPLITS, "all"):
            raise ValueError(
                'predict_split must be "train", "val", "test" or "all", not '
                f"{given['predict_split']!r}."
            )
        if given["task"] not in ("auto", *TASKS):
            raise ValueError(f'task must be "auto" or one of {TASKS}, not {given["task"]!r}.')
        self._trained: dict[str, Any] = {}
        self._fitting, self._asked = True, given["task"]
        self._fold: tuple[int, int] | None = None
        self._plan()

    @cached_property
    def sources(self) -> dict[str, Source]:
        """The data set's ``"train"`` part, and its ``"val"`` and ``"test"`` parts if it has any."""
        return self._open(Path(self.hparams["root"]).expanduser())

    def _open(self, root: Path) -> dict[str, Source]:
        raise NotImplementedError

    def _reader(self, split: str, part: str) -> Callable[[Tensor], Any]:
        """What turns rows of a part into inputs for the layer."""
        raise NotImplementedError

    def _learned(self) -> dict[str, Any]:
        """What a subclass takes from the training data, and later data must be read with."""
        raise NotImplementedError

    def _labels_file(self, root: Path) -> Path | None:
        if self.hparams["labels"] is None:
            return None
        path = Path(self.hparams["labels"]).expanduser()
        return root / path if not path.exists() and (root / path).exists() else path

    def _forget(self) -> None:
        for name in self._derived:
            vars(self).pop(name, None)

    def setup(self, stage: str) -> None:
        """Lightning's hook."""
        self._fitting = stage == "fit"
        self._forget()

    def state_dict(self) -> dict[str, Any]:
        """Lightning's hook: the classes, each split's fingerprints, and how samples were read."""
        return self._trained if self._trained and not self._fitting else self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Lightning's hook: read as that model's data was read, and keep its samples' splits."""
        self._trained = state
        self._forget()

    def expect(self, task: str) -> None:
        """Give the labels that a model of this task needs."""
        if self.hparams["task"] not in ("auto", task):
            raise ValueError(f"The model does {task}, but the data has task={self._asked!r}.")
        self._asked = task
        self._forget()

    def fold(self, number: int, count: int) -> Self:
        """A copy that tests on one of ``count`` folds of the training split, and fits the rest."""
        _ = self.sources  # the copies share them, and what they have decoded
        twin = copy.copy(self)
        twin._fold, twin.trainer = (number, count), None
        twin._forget()
        return twin

    @cached_property
    def _state(self) -> dict[str, Any]:
        known = {"task": self.task, "classes": self.classes, "marks": self.partition.marks()}
        return known | self._learned()

    def _texts(self) -> list[str]:
        return sorted({text for source in self.sources.values() for text in source.classes})

    def _where(self) -> str:
        return str(self.hparams["labels"] or self.hparams["root"])

    def _has_label_table(self) -> bool:
        return self.hparams["labels"] is not None or self.hparams["label_column"] is not None

    @cached_property
    def task(self) -> str:
        """``"classification"`` or ``"regression"``."""
        if (task := self._asked) != "auto" or (task := self._trained.get("task")):
            return task
        if self.hparams["classes"] or not self._has_label_table():
            return "classification"
        count = sum(int((source.labels >= 0).sum()) for source in self.sources.values())
        return TASKS[are_measurements(self._texts(), count, self._where())]

    @cached_property
    def classes(self) -> list[str]:
        """The names of the classes that are kept, in the order of their labels."""
        wanted = self.hparams["classes"]
        if self.task == "regression":
            if wanted:
                raise ValueError("classes cannot be chosen for regression.")
            return []
        if self._has_label_table():
            check_spellings(self._texts(), self._where())
        return classes.choose(self.sources, wanted, self._trained.get("classes"), self._fitting)

    def _labels(self, source: Source) -> Tensor:
        if self.classes or self.task == "classification":
            return classes.places(source, self.classes)
        if not (self._has_label_table() or self._fitting):  # folders' names need not be labels
            return torch.full((len(source),), torch.nan, dtype=torch.float64)
        values = numbers(source.classes, self._where())
        return torch.tensor([*values, torch.nan], dtype=torch.float64)[source.labels]

    def _plan(self) -> Plan:
        names = "val_share", "test_share", "per_class", "test_per_class", "seed"
        return Plan(**{name: self.hparams[name] for name in names}, fold=self._fold)

    def _known(self) -> dict[str, Tensor]:
        marks = self._trained.get("marks", {})
        return {name: each.cpu() for name, each in marks.items()}

    @cached_property
    def partition(self) -> Partition:
        """Which rows of which part are in each split."""
        found = {part: self._labels(source) for part, source in self.sources.items()}
        return Partition(self.sources, found, self._plan(), self._known(), self._fitting)

    def _part(self, split: str) -> str:
        return self.partition.part(self.hparams["predict_split"] if split == "predict" else split)

    def _rows(self, split: str) -> Tensor:
        source, chosen = self.sources[self._part(split)], self.hparams["predict_split"]
        everything = torch.arange(len(source))
        if split == "predict" and chosen == "test":
            if not labelled(self.partition.labels[self._part(split)]).any():
                return everything
            return torch.cat([self._rows("test"), everything[source.labels < 0]]).unique()
        split = chosen if split == "predict" else split
        return everything if split == "all" else self.partition.rows(split)

    @cached_property
    def splits(self) -> dict[str, Split]:
        """``"train"``, ``"val"``, ``"test"``, ``"predict"`` and ``"all"``."""
        splits = {}
        for name in (*SPLITS, "predict", "all"):
            part = self._part(name)
            read = partial(_read, self._reader(name, part), self.partition.labels[part])
            splits[name] = Split(read, self._rows(name))
        return splits

    def names(self, split: str, short: bool = False) -> list[str]:
        """The path of each sample in a split, or its place in the data set, in the split's order.

        A ``short`` path starts below the root.
        """
        source = self.sources[self._part(split)]
        return list(map(source.name if short else source.path, self.splits[split].index.tolist()))

    def labels(self, split: str) -> Tensor:
        """A split's labels: places in ``classes``, or numbers. -1 and NaN stand for none."""
        return self.partition.labels[self._part(split)][self.splits[split].index]

    def example(self) -> Any:
        """A batch of one input."""
        return next(self.splits[name] for name in ("train", "all") if len(self.splits[name]))[0][0]

    def _batch_size(self, most: int, values: int) -> int:
        return min(max(BATCH_VALUES // values, 1), most)

    def test_dataloader(self) -> DataLoader[Any]:
        """Lightning's hook."""
        if note := self._overlap("test"):
            warnings.warn(note, stacklevel=2)
        return super().test_dataloader()

    def on_exception(self, exception: BaseException) -> None:
        """Lightning's hook: the layer knows a blank sample only by its place in a batch."""
        super().on_exception(exception)
        if not isinstance(exception, EmptyMeasureError):
            return
        for name in SPLITS if self._fitting else ("predict", *SPLITS):
            for place in range(len(self.splits[name])):
                if not as_measures(self.splits[name][place][0]).mass.all():
                    advice = "On the command line, that is --model.on_empty zeros."
                    exception.add_note(f"{advice} One such is {self.names(name)[place]}.")
                    return

    def _overlap(self, split: str) -> str:
        count = self.partition.overlap(split)
        total = len(self.splits[split])
        return f"{count:,} of the {total:,} {split} samples are copies of training samples." * (
            count > 0
        )

    def _why_none(self) -> str:
        advice = "Put the samples in a subfolder for each class, or give a table of labels."
        return (
            f" {self} To use a model, give it another root, or set predict_split to all."
            if self._texts()
            else f" None has a label. {advice}"
        )

    def __str__(self) -> str:
        sizes = ", ".join(f"{len(self.splits[name]):,} {name}" for name in SPLITS)
        parts = [(self.sources[part], found) for part, found in self.partition.labels.items()]
        bare = sum(int((source.labels < 0).sum()) for source, _ in parts)
        others = sum(int((~labelled(found)).sum()) for _, found in parts) - bare
        skipped = [name for source, _ in parts for name in source.skipped]
        mixed = self.partition.conflicts()
        more = f" and {len(self.classes) - 30} more" * (len(self.classes) > 30)
        notes = [
            f"Classes {self.classes[:30]}{more}." if self.classes else "",
            f"Samples: {sizes}.",
            f"Left out: {others:,} of other classes." if others else "",
            f"Without a label: {bare:,}." if bare else "",
            f"Files of other types: {len(skipped):,}, such as {skipped[0]}." if skipped else "",
            f"Copies under different labels: {mixed:,}." if mixed else "",
            *map(self._overlap, ("val", "test")),
        ]
        return " ".join(filter(None, notes))
