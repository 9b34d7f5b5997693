"""The pictures that the commands write."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..lightning import ImageDataModule, TableDataModule
from ..lightning.lot import LOTModel
from ..lightning.sourced import SourcedDataModule
from ..measures import Measures
from ..nn import LOTEmbedding

SAMPLES, VALUES = 256, 2**25  # the most training samples, and features of them, to draw from


def check_cmap(name: str | None) -> None:
    """Refuse an unknown colour map before any work is done."""
    if name is not None:
        import matplotlib

        if name not in matplotlib.colormaps:
            raise ValueError(f"--cmap must be one of matplotlib's colour maps, not {name!r}.")


def _style(data: ImageDataModule, cmap: str | None) -> dict[str, Any]:
    """Draw as the data's own pictures are."""
    grid, extent = data.grid(), data.sources["train"].example.extent
    spacing = None if extent is None else [x / n for x, n in zip(extent, grid, strict=True)]
    cmap = cmap or ("gray_r" if data.is_inverted() else "gray")
    return {"grid": grid, "spacing": spacing, "cmap": cmap}


def _save(figure: Any, path: Path) -> Path:
    import matplotlib.pyplot as plt

    figure.savefig(path, dpi=120)
    plt.close(figure)
    return path


def draw_modes(
    paths: list[Measures], data: SourcedDataModule, cmap: str | None, path: Path
) -> None:
    """A row for each component."""
    from .. import plot

    if isinstance(data, ImageDataModule):
        _save(plot.modes(paths, **_style(data, cmap)), path)
    elif isinstance(data, TableDataModule):
        _save(plot.modes(paths, columns=data.columns), path)


def _sample(model: LOTModel, data: SourcedDataModule) -> tuple[Tensor, Any] | None:
    """The features and the labels of some training samples, if they differ."""
    order = torch.randperm(len(data.splits["train"]), generator=torch.Generator().manual_seed(0))
    rows = order[: min(max(VALUES // model.head.in_features, 16), SAMPLES)]
    labels = data.labels("train")[rows]
    if not 1 < len(labels.unique()) < (len(rows) if data.classes else math.inf) or len(rows) < 4:
        return None
    features = torch.cat([model.embed(x.to(model.device)) for x, _ in data.read("train", rows)])
    return features, [data.classes[label] for label in labels] if data.classes else labels


@torch.no_grad()
def draw_separation(
    model: LOTModel, data: SourcedDataModule, cmap: str | None, folder: Path
) -> Path | None:
    """What separates the samples: for tables by column, and for a template as images."""
    tables = isinstance(data, TableDataModule) and model.keeps_units
    if not (tables or model.hparams.get("grid")) or (sample := _sample(model, data)) is None:
        return None
    from .. import plot

    features, labels = sample
    if isinstance(data, ImageDataModule) and isinstance(model.embedding, LOTEmbedding):
        figure = plot.discriminant(model.embedding, features, labels, **_style(data, cmap))
        return _save(figure, folder / "discriminant.png")
    figure = plot.separation(model.inverse(features), labels, model.columns)
    return _save(figure, folder / "columns.png")
