"""``pga``: fit components to a data set, and write the scores, a picture and the model."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..datasets.spreadsheets import write_table
from ..lightning import ImageDataModule, TableDataModule
from ..lightning.sourced import SourcedDataModule
from ..measures import Measures, as_measures
from ..nn import PGA, TangentPCA
from ..nn.column_scale import ColumnScale
from ..references import template
from .data import data_module
from .figures import draw_modes
from .options import Options

METHODS = {"pga": PGA, "tangent_pca": TangentPCA}
FILES = ("scores.csv", "modes.png", "model.pt", "columns.json")


def _measures(data: SourcedDataModule, split: str) -> Iterator[Measures]:
    names, start = data.names(split), 0
    for x, labels in data.read(split, torch.arange(len(names))):
        measures = Measures.cat([as_measures(x)])
        if len(measures) != len(labels):
            raise ValueError("pga needs one channel: leave out --data.channels.")
        if blank := (measures.mass == 0).nonzero()[:1, 0].tolist():
            raise ValueError(f"{names[start + blank[0]]} is empty: it has no mass.")
        start += len(labels)
        yield measures


def _settings(options: Options) -> tuple[Any, dict[str, Any], str, bool | None]:
    """The model's class and arguments, the kind of reference, and whether to scale columns."""
    given = options.given("model")
    reference, scale = given.pop("reference", "barycenter"), given.pop("scale_columns", None)
    linear = reference == "template" or given.get("reach") is not None
    method = given.pop("method", None) or ("tangent_pca" if linear else "pga")
    if method not in METHODS or reference not in ("barycenter", "template"):
        raise ValueError(
            f"--model.method must be one of {list(METHODS)}, and --model.reference barycenter or "
            f"template, not {method!r} and {reference!r}."
        )
    if reference == "template" and given.get("size") not in (None, options.default("model.size")):
        raise ValueError("A template has a point for each pixel: set --data.size instead.")
    shown = {"progress": sys.stderr.isatty()} if method == "pga" else {}
    values = shown | options.suited("model", given, METHODS[method], method)
    METHODS[method](**values)  # it refuses bad ones, before any data is read
    return METHODS[method], values, reference, scale


def _template(data: SourcedDataModule, training: Measures, seed: int) -> Measures:
    if not isinstance(data, ImageDataModule):
        raise ValueError("A template is for images or volumes.")
    return template(training, data.grid(), seed=seed)


def _label_texts(data: SourcedDataModule, split: str) -> list[Any]:
    labels = data.labels(split).tolist()
    if data.task == "regression":
        return ["" if label != label else label for label in labels]
    return [data.classes[label] if label >= 0 else "" for label in labels]


@torch.no_grad()
def pga(options: Options) -> None:
    """Labels are optional. No samples are held out, unless shares are given."""
    directory = Path(options.config.output.directory)
    kind, values, reference, scaled = _settings(options)
    if any((directory / name).exists() for name in FILES):
        raise FileExistsError(
            f"{directory} holds earlier results: remove them, or write elsewhere."
        )
    directory.mkdir(parents=True, exist_ok=True)
    data = data_module(options, {"val_share": 0.0, "test_share": 0.0} | options.given("data"))
    splits = [name for name in ("train", "val", "predict") if len(data.splits[name])]
    training, scale = Measures.cat(list(_measures(data, splits[0]))), ColumnScale()
    if isinstance(data, TableDataModule) if scaled is None else scaled:
        scale.fit(training)
    training = scale(training)
    if reference == "template":
        values["reference"] = _template(data, training, values.get("seed", 0))
    model = kind(**values).fit(training)
    rows = []
    for split in splits:
        batches = [training] if split == splits[0] else map(scale, _measures(data, split))
        scores = torch.cat([model(each) for each in batches]).numpy()
        named = zip(data.names(split, short=True), _label_texts(data, split), scores, strict=True)
        rows += [[name, label, int(split == splits[0]), *each] for name, label, each in named]
    header = [
        "sample",
        "label",
        "fitted",
        *(f"component_{k + 1}" for k in range(model.n_components)),
    ]
    write_table(directory / FILES[0], header, rows, (str(cell) for row in rows for cell in row[:2]))
    times = torch.linspace(0, 1, 5)
    paths = [scale.inverse(model.geodesic(k, times)) for k in range(model.n_components)]
    draw_modes(paths, data, options.config.cmap, directory / FILES[1])
    with (directory / FILES[2]).open("wb") as file:
        torch.save(model.state_dict(), file)
    if isinstance(data, TableDataModule) or scale.centre is not None:
        columns = {name: each.tolist() for name, each in scale.state_dict().items()}
        (directory / FILES[3]).write_text(
            json.dumps({"columns": getattr(data, "columns", None)} | columns)
        )
    written = ", ".join(name for name in FILES if (directory / name).exists())
    print(f"Fitted {len(training):,} samples, and scored {len(rows):,}. In {directory}: {written}.")
    if isinstance(model, TangentPCA):
        shares = ", ".join(f"{share:.1%}" for share in model.explained_variance_ratio)
        print(f"Shares of the variance: {shares}")
    else:
        residuals = " ".join(f"{each:.4g}" for each in model.residuals)
        print(f"Mean squared distances to each component alone (lower explains more): {residuals}")
