"""Stream predictions to files, one series for each rank, and read them back in order."""

import json
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from ..datasets.spreadsheets import write_table
from .linear import LinearModel
from .sourced import SourcedDataModule

FORMAT = 1
PARTS, NAMES, TABLE = "rank*-part*.pt", "names.json", "predictions.csv"


class PredictionWriter(BasePredictionWriter):
    """Write a model's output as it comes. A file appears whole or not at all.

    The model's ``predict_step`` gives a tensor with a row for each sample, or a dict of them. For
    this package's models there is also ``predictions.csv``, with the columns ``sample``,
    ``prediction`` and ``score_CLASS``: each class's probability, or its margin for a hinge head.

    Args:
        directory: Where to write. One that holds earlier predictions is refused.
        what: Which entry of a dict the ``.pt`` files hold. This package's are ``"predictions"``
            (labels or numbers), ``"scores"`` (before any softmax) and ``"embeddings"``.
        part_bytes: About how much a rank gathers before it writes a file.
    """

    def __init__(
        self, directory: str = "predictions", what: str = "predictions", part_bytes: int = 2**24
    ) -> None:
        super().__init__("batch")
        self.directory, self.what, self.part_bytes = Path(directory), what, part_bytes
        self._claimed = False

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Lightning's hook."""
        if isinstance(trainer.predict_dataloaders, list | tuple):
            raise ValueError("PredictionWriter takes one data loader at a time.")
        self._claimed = trainer.is_global_zero and self._claim()
        if not trainer.strategy.broadcast(self._claimed):
            raise FileExistsError(
                f"The folder {self.directory} holds earlier predictions: remove them, or choose "
                "another directory."
            )
        self._run, self._written = trainer.strategy.broadcast(uuid.uuid4().hex), 0
        self._indices: list[int] = []
        self._batches: list[dict[str, Tensor]] = []

    def _claim(self) -> bool:
        """Only one of two runs that start together can create a file."""
        self.directory.mkdir(parents=True, exist_ok=True)
        if any(self.directory.glob(PARTS)) or (self.directory / TABLE).exists():
            return False
        try:
            (self.directory / NAMES).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        """Lightning's hook: a run that wrote nothing leaves the directory free."""
        if self._claimed and not any(self.directory.glob(PARTS)):
            (self.directory / NAMES).unlink(missing_ok=True)
        self._claimed = False

    def write_on_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        output: Tensor | dict[str, Tensor],
        indices: Sequence[int] | None,
        *_: Any,
    ) -> None:
        """Lightning's hook."""
        if not indices:
            raise ValueError(
                "PredictionWriter needs a loader over an indexable data set, with a batch_size."
            )
        values = output.get(self.what) if isinstance(output, dict) else output
        if not isinstance(values, Tensor) or values.shape[:1] != (len(indices),):
            raise ValueError(
                f"The model gives no {self.what}: its predict_step must return a tensor with a row "
                "for each sample, or a dict with one under that name."
                + (f" It gives {list(output)}." if isinstance(output, dict) else "")
            )
        batch = {"values": values}
        if _has_table(module) and isinstance(output, dict):
            batch["predictions"], none = output["predictions"], torch.empty(len(indices), 0)
            batch["scores"] = output.get("probabilities", output.get("scores", none))
        self._indices += indices
        self._batches.append({name: each.cpu() for name, each in batch.items()})
        row_bytes = sum(each[0].nbytes for each in batch.values())
        if len(self._indices) * row_bytes >= self.part_bytes:
            self._flush(trainer)

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Lightning's hook."""
        if self._indices:
            self._flush(trainer)
        trainer.strategy.barrier()
        if self._claimed:
            self._name_rows(trainer, module)
        self._claimed = False
        trainer.strategy.barrier()

    def _name_rows(self, trainer: Trainer, module: LightningModule) -> None:
        data, loader = getattr(trainer, "datamodule", None), trainer.predict_dataloaders
        classes, samples = getattr(module, "trained_on", {}).get("classes", []), []
        if isinstance(data, SourcedDataModule):
            classes, samples = data.classes, data.names("predict")
        key = {"classes": classes, "samples": samples}
        (self.directory / NAMES).write_text(json.dumps(key, indent=1))
        if _has_table(module) and loader is not None:
            names = data.names("predict", short=True) if samples and data else None
            _write_csv(self.directory, names or list(map(str, range(len(loader.dataset)))), classes)

    def _flush(self, trainer: Trainer) -> None:
        loader: Any = trainer.predict_dataloaders
        part = {
            "format": FORMAT,
            "run": self._run,
            "samples": len(loader.dataset),
            "ranks": trainer.world_size,
            "indices": torch.tensor(self._indices),
        } | {name: torch.cat([each[name] for each in self._batches]) for name in self._batches[0]}
        path = self.directory / f"rank{trainer.global_rank}-part{self._written:05}.pt"
        with (draft := path.with_suffix(".draft")).open("wb") as file:
            torch.save(part, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        self._indices, self._batches, self._written = [], [], self._written + 1


def _has_table(module: LightningModule) -> bool:
    return isinstance(module, LinearModel) and bool(module.prepared)


def _load(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, weights_only=True, mmap=True)
    except (RuntimeError, OSError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def read_predictions(directory: str | Path) -> Tensor:
    """What a :class:`PredictionWriter` wrote, with a row for each sample in the data set's order.

    Raises:
        ValueError: If any sample is missing or repeated, or the files come from several runs.
    """
    return _gathered(directory, "values")


def _gathered(directory: str | Path, name: str) -> Tensor:
    parts = [_load(path) for path in sorted(Path(directory).glob(PARTS))]
    if not parts:
        raise FileNotFoundError(f"{directory} holds no predictions ({PARTS}).")
    if len({part["run"] for part in parts}) > 1:
        raise ValueError(f"{directory} mixes the files of several runs.")
    first = parts[0]
    seen = torch.cat([part["indices"] for part in parts]).bincount(minlength=first["samples"])
    for fault, rows in (
        ("missing", (seen == 0).nonzero()[:, 0]),
        ("repeated", (seen > 1).nonzero()[:, 0]),
    ):
        if len(rows):
            raise ValueError(
                f"{len(rows)} of {len(seen)} samples are {fault} in {directory}, starting with "
                f"{rows[:5].tolist()}: check the parts of ranks "
                f"{(rows % first['ranks']).unique().tolist()}."
            )
    values = first[name].new_empty(len(seen), *first[name].shape[1:])
    for part in parts:
        values[part["indices"]] = part[name]
    return values


def _write_csv(directory: Path, samples: list[str], classes: list[str]) -> None:
    predictions, scores = _gathered(directory, "predictions"), _gathered(directory, "scores")
    classes = [*classes, *(f"{k}" for k in range(len(classes), scores.shape[1]))][: scores.shape[1]]
    count = predictions[0].numel()
    header = ["prediction"] if count == 1 else [f"prediction_{k}" for k in range(count)]

    def rows() -> Iterator[list[Any]]:
        for sample, found, each in zip(samples, predictions.numpy(), scores.numpy(), strict=True):
            yield [sample, classes[found], *each] if classes else [sample, *found]

    header = ["sample", *header, *(f"score_{name}" for name in classes)]
    write_table(directory / TABLE, header, rows(), samples)
