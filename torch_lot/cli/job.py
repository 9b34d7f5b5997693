"""Make a command's data module, model and trainer, from its options and its checkpoint."""

import pickle
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from ..lightning import ImageDataModule, LOTClassifier, LOTRegressor, TableDataModule, format1
from ..lightning.encoding import encode
from ..lightning.lot import LOTModel
from ..lightning.sourced import SourcedDataModule
from ..lightning.tasks import Classification, Regression
from ..measures import as_measures
from .data import data_module, data_settings
from .options import Options, arguments

MODELS: dict[str, type[LOTModel]] = {"classification": LOTClassifier, "regression": LOTRegressor}
# A checkpoint's model may run with other values of these. It checks the blur itself.
FREE = {"backend", "tol", "max_iter", "on_empty", "blur", "encoder", "num_classes", "channels"}
TRAINING = {"lr", "encoder_lr", "weight_decay", "dropout"}
TRAINS = (*TRAINING, "encoder", "learnable", "learn_blur")  # options that need a trained head


class Job:
    """Options win over a checkpoint's settings, unless they would spoil its results."""

    def __init__(self, options: Options) -> None:
        self.options, self.path = options, options.config.ckpt_path
        self.restore = {"ckpt_path": self.path, "weights_only": options.config.weights_only}
        self.saved = {} if self.path is None else self._load(Path(self.path))

    def _load(self, path: Path) -> dict[str, Any]:
        weights_only = self.restore["weights_only"] is not False
        try:
            with path.open("rb") as file:
                saved = torch.load(file, "cpu", weights_only=weights_only)
        except (RuntimeError, pickle.UnpicklingError, EOFError, IndexError, KeyError) as error:
            raise ValueError(f"{path} is damaged, or is no checkpoint of torch-lot.") from error
        state = saved.get("state_dict", {}) if isinstance(saved, dict) else {}
        if not state.keys() & {"embedding.reference_points", "embedding.directions"}:
            raise ValueError(f"{path} is no checkpoint of torch-lot.")
        format1.upgrade(saved)
        if "columns" in saved["trained_on"]:
            saved.setdefault("datamodule_hyper_parameters", {})["dataset"] = "Tables"
        return saved

    def settings(self) -> dict[str, dict[str, Any]]:
        """The checkpoint's settings for the model and for the data."""
        keys = {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}
        return {group: dict(self.saved.get(key, {})) for group, key in keys.items()}

    @cached_property
    def data(self) -> SourcedDataModule:
        """It knows what the checkpoint was trained on."""
        values, trained = self.options.given("data"), self.saved.get("trained_on", {})
        if self.path is not None:
            values = data_settings(self.options, self.settings()["data"], trained)
        if self.options.config.cv:
            values = {"val_share": 0.0, "test_share": 0.0} | values
        data = data_module(self.options, values)
        data.setup(self.options.command)
        data.load_state_dict(trained)
        if task := self._task():
            data.expect(task)
        classes = trained.get("classes")
        if classes and self.options.command == "fit" and data.classes != classes:
            raise ValueError(f"The checkpoint's classes are {classes}, not {data.classes}.")
        return data

    def _task(self) -> str | None:
        if self.path is not None:
            return self.saved.get("task", "classification")
        head = self.options.config.model.head
        return next(
            (task.name for task in (Classification, Regression) if head in task.heads), None
        )

    def model(self) -> LOTModel:
        """A new one, whose shape follows the data or the checkpoint."""
        kind, given = MODELS[self.data.task], self.options.given("model")
        given = self.options.suited("model", given, kind, self.data.task)
        if self.path is None:
            return kind(**self._shaped(given, kind))
        defaults = {name: each.default for name, each in signature(kind).parameters.items()}
        saved = defaults | self.settings()["model"]  # an older one lacks the newer options
        free = FREE | (TRAINING if self.options.command == "fit" else set())
        for name in given.keys() & saved.keys() - free:
            if torch.is_tensor(saved[name]) or given[name] != saved[name]:
                raise ValueError(
                    f"The checkpoint was trained with --model.{name} {saved[name]}, not "
                    f"{given[name]}. Leave the option out, or fit a new model."
                )
        fixed = {name: saved[name] for name in ("num_classes", "channels") if name in saved}
        given = {name: each for name, each in given.items() if name != "blur" or each is not None}
        return kind(
            **{k: each for k, each in (saved | given | fixed).items() if k in arguments(kind)}
        )

    def _shaped(self, given: dict[str, Any], kind: type) -> dict[str, Any]:
        data, encoder = self.data, given.get("encoder")
        if not len(data.splits["train"]):
            data.train_dataloader()  # which says why
        x, shape = data.example(), {}
        if encoder is None:
            shape["channels"] = len(as_measures(x))
        else:
            with torch.no_grad():
                x = encode(encoder.eval(), x, given.get("channels", 1))
            encoder.train()
        if kind is LOTClassifier:
            shape["num_classes"] = len(data.classes)
        defaults: dict[str, Any] = {"dim": as_measures(x).dim}
        trains = any(given.get(k) not in (None, self.options.default(f"model.{k}")) for k in TRAINS)
        if isinstance(data, TableDataModule):  # few samples, for which closed forms do best
            defaults["reference"] = "barycenter" if given.get("reach") is None else "kmeans"
            defaults |= {"head": "lda"} if kind is LOTClassifier and not trains else {}
        if given.get("reference") == "template":
            if not isinstance(data, ImageDataModule) or encoder is not None:
                raise ValueError("A template is for images or volumes, without an encoder.")
            defaults["grid"] = data.grid()
            defaults |= {"head": "lda"} if kind is LOTClassifier and not trains else {}
        defaults |= {"head": "linear"} if kind is LOTRegressor and trains else {}
        return defaults | given | shape

    def trainer(self, **defaults: Any) -> Trainer:
        """The trainer that the options describe, with a folder of its own for its logs."""
        values = defaults | self.options.trainer()
        trainer = Trainer(**values)
        default_logger = values.get("logger", True) is True and not values.get("fast_dev_run")
        while default_logger and rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            logger: Any = trainer.logger
            try:
                Path(logger.log_dir).mkdir(parents=True)
                break
            except FileExistsError:  # another command took that version a moment ago
                trainer.logger = type(logger)(logger.save_dir, logger.name, logger.version + 1)
        return trainer

    def quiet_trainer(self) -> Trainer:
        """The same devices, precision and length of run, without logs, callbacks or checkpoints."""
        values = self.options.trainer()
        values.update(logger=False, callbacks=None, profiler=None, limit_val_batches=0)
        values.update(enable_checkpointing=False, enable_model_summary=False)
        return Trainer(**values)
