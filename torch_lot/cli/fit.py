"""``fit``: train, then score on held-out samples or folds, beside a baseline."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import SaveConfigCallback

from ..lightning.linear import LinearModel
from ..lightning.lot import LOTModel
from ..lightning.sourced import SourcedDataModule
from .baseline import baseline
from .figures import draw_separation
from .job import Job
from .options import Options


class Score(NamedTuple):
    """A model's metrics on a test split, and that split's labels."""

    metrics: Any
    labels: torch.Tensor


def _score(trainer: Trainer, model: LinearModel, data: SourcedDataModule) -> Score:
    (metrics,) = trainer.test(model, datamodule=data, verbose=False)
    return Score(metrics, data.labels("test"))


def _fitted_score(job: Job, model: LinearModel, data: SourcedDataModule) -> Score:
    trainer = job.quiet_trainer()
    trainer.fit(model, datamodule=data)
    return _score(trainer, model, data)


def _line(title: str, name: str, scores: Sequence[Score]) -> str:
    """The score of all the splits' samples together."""
    labels = torch.cat([score.labels for score in scores])

    def mean(metric: str, power: int = 1) -> float:
        return sum(each[f"test_{metric}"] ** power * len(y) for each, y in scores) / len(labels)

    if not labels.is_floating_point():
        return f"{title} accuracy, {name + ':':11} {mean('accuracy'):.2%}"
    variance = labels.var(correction=0).item()
    r2 = 1 - mean("rmse", 2) / variance if variance else math.nan
    return f"{title} R2, {name + ':':11} {r2:.3f} (mean absolute error {mean('mae'):.4g})"


def _config(job: Job) -> Any:
    """All the options, with those that came from the checkpoint."""
    options = job.options
    config = options.config.clone()
    for group, values in job.settings().items():
        for name, value in values.items():
            key = f"{group}.{name}"
            if key in config and key not in options.explicit and not torch.is_tensor(value):
                config[key] = value
    config.pop("config", None)
    return config


def fit(options: Options) -> None:
    """Our score and the checkpoint are printed before the baseline is trained."""
    job, count = Job(options), options.config.cv
    if count is not None and count < 2:
        raise ValueError(f"--cv needs at least 2 folds, not {count}.")
    data, model = job.data, job.model()
    folds = [data.fold(number, count) for number in range(count or 0)]
    if folds and data.classes and data.labels("train").bincount().max() == 1:
        raise ValueError("--cv needs a class with two samples: one to train on, and one to test.")
    for fold in folds[:1]:
        fold.share("test")  # it refuses too many folds, before anything is trained
    trainer = job.trainer()
    if options.config.trainer.fast_dev_run:
        return trainer.fit(model, datamodule=data, **job.restore)
    saver = SaveConfigCallback(options.parser, _config(job), overwrite=True)
    trainer.callbacks.insert(0, saver)  # type: ignore[attr-defined]
    trainer.fit(model, datamodule=data, **job.restore)

    def say(line: object) -> None:
        trainer.print(line, flush=True)

    say(data)
    path = getattr(trainer.checkpoint_callback, "best_model_path", "")
    say(f"Checkpoint: {path or 'none was saved'}")
    folder, cmap = Path(trainer.log_dir or "."), options.config.cmap
    if trainer.is_global_zero and (picture := draw_separation(model, data, cmap, folder)):
        say(f"What separates the samples: {picture}")
    runs: dict[str, list[tuple[LOTModel, SourcedDataModule]]] = {}
    if len(data.splits["test"]):
        runs["Held-out"] = [(model, data)]
        say(_line("Held-out", "LOT", [_score(trainer, model, data)]))
    if folds:
        runs["Cross-validated"] = [(job.model(), fold) for fold in folds]
        scores = [_fitted_score(job, *run) for run in runs["Cross-validated"]]
        say(_line("Cross-validated", "LOT", scores))
    for title, fitted in runs.items() if options.config.baseline else ():
        scores = []
        for each, part in fitted:
            name, plain = baseline(each, part.example())
            scores.append(_fitted_score(job, plain, part))
        say(_line(title, name, scores))
    return None
