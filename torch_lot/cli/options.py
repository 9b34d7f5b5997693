"""Parse a command line, and tell the options that were given from the defaults."""

import argparse
import inspect
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from ..lightning import (
    ImageDataModule,
    LOTClassifier,
    LOTRegressor,
    PredictionWriter,
    TableDataModule,
)
from ..nn import PGA, TangentPCA

ABOUT = {
    "fit": "Train a classifier or a regressor, and score it on held-out samples.",
    "validate": "Score a checkpoint on the validation split.",
    "test": "Score a checkpoint on the test split.",
    "predict": "Write a checkpoint's predictions, as predictions.csv and as tensors.",
    "pga": "Find a data set's modes of variation, by PGA or tangent PCA.",
}
TRAINER = {
    "accelerator": "cpu",
    "max_epochs": 100,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
# These depend on the data or on the command, so their default is null.
OPEN = (
    "data.val_share",
    "data.test_share",
    "model.dim",
    "model.grid",
    "model.head",
    "model.reference",
)


class _Parser(LightningArgumentParser):
    def format_help(self, *args: Any, **kwargs: Any) -> str:
        """Without the thousands of modules that could be an encoder, or the docstrings' markup."""
        text = re.sub(r",\s+known\s+subclasses:[^)]*", "", super().format_help(*args, **kwargs))
        return re.sub(r":class:`(?:~[\w.]*\.)?(\w+)`", r"\1", text).replace("``", "")


def arguments(kind: type) -> set[str]:
    """The names of a class's arguments."""
    return set(inspect.signature(kind).parameters)


def _add_classes(parser: LightningArgumentParser, group: str, *kinds: type, skip: set[str]) -> None:
    """One group of options, with the arguments of them all."""
    for number, kind in enumerate(kinds):
        parser.add_class_arguments(
            kind, group, as_group=not number, skip=skip & arguments(kind), instantiate=False
        )
        skip = skip | arguments(kind)


def _add_models(parser: LightningArgumentParser, command: str) -> None:
    _add_classes(
        parser, "model", LOTClassifier, LOTRegressor, skip={"reference", "head", "num_targets"}
    )
    add = parser.add_argument
    add(
        "--model.reference",
        type=str | None,
        help="gaussian or grid; or kmeans, barycenter or template, which are fitted to the "
        "training data; or sliced. By default gaussian, and for tables barycenter, or "
        "kmeans with a reach.",
    )
    add(
        "--model.head",
        type=str | None,
        help="For classes: logistic, hinge, lda or subspace. For numbers: linear or ridge. By "
        "default logistic, lda for tables or a template, and ridge, if the options allow.",
    )
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER.items()})
    parser.set_defaults({"model.dim": None})
    add("--ckpt_path", type=str | None, help="The checkpoint that fit printed.")
    add("--weights_only", type=bool | None, default=True, help="Refuse one that would run code.")
    add("--baseline", type=bool, default=True, help="After fit, train the head without LOT too.")
    add("--cv", type=int | None, help="After fit, cross-validate on this many folds.")
    if command in ("validate", "test"):
        add("--verbose", type=bool, default=True, help="Print the scores.")
    if command == "predict":
        _add_classes(parser, "output", PredictionWriter, skip=set())
        add("--return_predictions", type=bool | None, default=False, help="Keep them in memory.")


def _add_components(parser: LightningArgumentParser) -> None:
    _add_classes(parser, "model", PGA, TangentPCA, skip={"reference"})
    add = parser.add_argument
    add(
        "--model.method",
        type=str | None,
        help="pga, or tangent_pca: the default for a template or a reach.",
    )
    add("--model.reference", type=str | None, help="barycenter, or template for full resolution.")
    add("--model.scale_columns", type=bool | None, help="By default those of tables are scaled.")
    add("--output.directory", type=str, default="pga", help="Where to write.")


def _parser(command: str) -> LightningArgumentParser:
    parser = _Parser(prog=f"torch-lot {command}", description=ABOUT[command])
    parser.add_argument("-c", "--config", action="config", help="A YAML file of these options.")
    parser.add_argument(
        "--seed_everything",
        type=bool | int,
        default=0,
        help="For training. --data.seed draws the splits and folds.",
    )
    unused = {"predict_split", "cache_bytes", "redraw", "augment"} if command == "pga" else set()
    _add_classes(parser, "data", ImageDataModule, TableDataModule, skip=unused)
    parser.set_defaults({"data.val_share": None, "data.test_share": None})
    parser.add_argument("--cmap", type=str | None, help="Of pictures; grey, as the data is.")
    if command == "pga":
        _add_components(parser)
    else:
        _add_models(parser, command)
    return parser


@dataclass
class Options:
    """A parsed command line.

    Attributes:
        config: Every option.
        explicit: Those that were given, on the line or in a file.
    """

    command: str
    parser: LightningArgumentParser
    config: Namespace
    explicit: Namespace

    def given(self, group: str) -> dict[str, Any]:
        """A group's given options, with new objects for those that name a class."""
        made = self.parser.instantiate(Namespace(**{group: self.explicit.get(group, Namespace())}))
        found = made[group].as_dict().items()
        return {k: v for k, v in found if v is not None or f"{group}.{k}" not in OPEN}

    def default(self, key: str) -> Any:
        """An option's default."""
        return self.parser.get_default(key)

    def suited(self, group: str, values: dict[str, Any], kind: type, what: str) -> dict[str, Any]:
        """The values that a class takes. Any other must be at its default."""
        for name in values.keys() - arguments(kind):
            default = self.default(f"{group}.{name}")
            if values[name] not in (default, list(default) if isinstance(default, tuple) else None):
                raise ValueError(f"--{group}.{name} does not apply to {what}.")
        return {name: value for name, value in values.items() if name in arguments(kind)}

    def trainer(self) -> dict[str, Any]:
        """The trainer's arguments. Progress bars are for a terminal, not for a log."""
        given = {name: each for name, each in self.given("trainer").items() if each is not None}
        return TRAINER | {"enable_progress_bar": sys.stdout.isatty()} | given

    def destination(self) -> Path:
        """The folder that the command writes in."""
        config = self.config
        return Path(
            config.get("output.directory") or config.get("trainer.default_root_dir") or "."
        ).resolve()


def _with_quoted_names(args: Sequence[str]) -> list[str]:
    """YAML would read the class 010 as 8."""
    quoted = list(args)
    for place, (before, word) in enumerate(pairwise(["", *args])):
        if before == "--data.classes" or word.startswith("--data.classes="):
            quoted[place] = re.sub(r"(?<=[\[,]) *(0\d+) *(?=[,\]])", r'"\1"', word)
    return quoted


def parse(args: Sequence[str]) -> Options:
    """Help, and a bad command line, end the program."""
    top = argparse.ArgumentParser(prog="torch-lot", description="Linear Optimal Transport.")
    commands = top.add_subparsers(dest="command", required=True)
    for name, about in ABOUT.items():
        commands.add_parser(name, help=about)
    command = top.parse_args(args[:1]).command
    parser, rest = _parser(command), _with_quoted_names(args[1:])
    config = parser.parse_args(rest)
    if command not in ("fit", "pga") and config.ckpt_path is None:
        parser.exit(2, f"torch-lot: error: {command} needs --ckpt_path, which fit printed.\n")
    return Options(command, parser, config, parser.parse_args(rest, defaults=False))
