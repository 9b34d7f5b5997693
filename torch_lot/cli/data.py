"""A command's data: its module, and which of a checkpoint's settings still hold for it."""

from pathlib import Path
from typing import Any

from ..datasets.catalogue import DIGITS
from ..datasets.folders import find_parts, holds
from ..datasets.formats import SUFFIXES
from ..lightning import ImageDataModule, TableDataModule
from ..lightning.sourced import SourcedDataModule
from .options import Options

Values = dict[str, Any]
# What belongs to the samples of one data set, and does not carry over to another.
OWN = ("options", "per_class", "test_per_class", "canvas", "scale", "shift", "redraw")


def data_module(options: Options, values: Values) -> SourcedDataModule:
    """The one that ``values["dataset"]`` names."""
    if "dataset" not in values and values.get("root", "data") != "data":
        raise ValueError(
            f"Say what {values['root']} holds: --data.dataset ImageFolder, Tables, or the name of "
            "a torchvision data set."
        )
    if values.get("dataset") != "Tables":
        return ImageDataModule(**options.suited("data", values, ImageDataModule, "images"))
    values = {"root": "data"} | {name: each for name, each in values.items() if name != "dataset"}
    return TableDataModule(**options.suited("data", values, TableDataModule, "tables"))


def data_settings(options: Options, saved: Values, trained: Values) -> Values:
    """A checkpoint's settings, with the options that were given beside it."""
    given, from_file = options.given("data"), bool(options.config.config)
    values, root = saved | given, _root(saved | given)
    moved = root != _root(saved)
    pinned = ["val_share", "test_share", "channels"]
    pinned += ["invert", "remove_background"] if "marks" in trained and not moved else []
    pinned += [] if trained.keys() & {"marks", "files"} else ["seed"]
    for name in pinned:
        if name in saved and values[name] != saved[name]:
            was = "unset" if saved[name] is None else saved[name]
            raise ValueError(
                f"The checkpoint was trained with --data.{name} {was}, and another value would "
                "spoil its results. Leave the option out."
            )
    if moved:
        values = _elsewhere(options, saved, values, root)
    # A run's own config.yaml holds a root and a split too, which nobody chose for this command.
    root_chosen = moved or ("root" in given and not from_file)
    split_chosen = given.get("predict_split") not in (None, "test" if from_file else None)
    is_folder = values.get("dataset") in ("ImageFolder", "Tables")
    if root_chosen and not split_chosen and is_folder and not find_parts(root):
        values["predict_split"] = "all"
    return values


def _root(values: Values) -> Path:
    return Path(values.get("root", "data")).expanduser().resolve()


def _elsewhere(options: Options, saved: Values, values: Values, root: Path) -> Values:
    """Drop the settings that came with the checkpoint's own root."""
    dataset, stale = values.get("dataset", "digits"), set[str]()
    if dataset != "Tables" and (dataset in DIGITS or holds(root, SUFFIXES)):
        dataset = "ImageFolder"
    if dataset != saved.get("dataset"):
        stale.update(OWN)
    # Another cohort may reuse the names of the first, so its labels must be asked for.
    if options.command == "predict" or "data.labels" not in options.explicit:
        stale.add("labels")
    if root.is_dir():
        stale.add("sample_column")
    kept = {name: x for name, x in values.items() if name not in stale or x != saved.get(name)}
    if kept.get("labels") is None and kept.get("sample_column") is None:
        kept.pop("label_column", None)
    return kept | {"dataset": dataset}
