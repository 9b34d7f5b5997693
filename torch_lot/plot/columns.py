"""Pictures of clouds in many dimensions, a named column at a time."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from ..datasets.columns import is_table
from ..measures import Measures
from ..measures.numerics import normalise, or_one
from ..measures.pixels import Spacing
from ..nn import PGA, TangentPCA
from ..solvers.exact.quantile import holders
from .panels import Slices, panel_grid
from .pictures import geodesic

LEVELS = torch.linspace(0.005, 0.995, 100, dtype=torch.float64)
THIRDS = ("lowest third", "middle third", "highest third")
THIN_LINES = 15  # samples that are drawn of each class


def _plain(text: object) -> str:
    return str(text).replace("$", r"\$")


def _quantiles(points: Tensor, weights: Tensor) -> Tensor:
    """``(B, d, levels)`` of points ``(B, m, d)`` with weights ``(B, m)`` that sum to 1."""
    values, order = points.mT.sort(2)
    levels = weights[:, None].take_along_dim(order, 2).cumsum(2)
    return values.gather(2, holders(levels, LEVELS))


def _read(maps: Any, columns: Sequence[str] | None) -> tuple[Tensor, Tensor, list[str]]:
    """The points ``(B, m, d)``, their weights ``(B, m)``, and the columns' names."""
    if isinstance(maps, Measures):
        points, weights = maps.points.cpu().double(), maps.weights.cpu().double()
    else:
        pairs = [each if isinstance(each, tuple) else (each, None) for each in maps]
        first = pairs[0][0]
        if len({np.shape(each) for each, _ in pairs}) != 1 or len(np.shape(first)) != 2:
            raise ValueError("maps must have the same points for all samples: use an inverse.")
        columns = list(first.columns) if columns is None and is_table(first) else columns
        points = torch.from_numpy(np.stack([np.asarray(each, float) for each, _ in pairs]))
        given = [np.ones(points.shape[1]) if each is None else each for _, each in pairs]
        weights = torch.from_numpy(np.array(given, float))
    names = [f"column {k}" for k in range(points.shape[2])] if columns is None else list(columns)
    if len(names) != points.shape[2]:
        raise ValueError(f"There are {len(names)} names for {points.shape[2]} columns.")
    return points, normalise(weights)[0], list(map(_plain, names))


def _groups(labels: Any) -> tuple[Tensor, list[str]]:
    labels = labels.cpu() if isinstance(labels, Tensor) else labels
    if pd.isna(np.asarray(labels, object)).any():
        raise ValueError("A label is missing: leave its sample out.")
    labels = np.asarray(labels).reshape(-1)
    names, groups = np.unique(labels, return_inverse=True)
    if labels.dtype.kind in "fiu" and len(names) > (3 if labels.dtype.kind == "f" else 20):
        return torch.from_numpy(labels.argsort().argsort() * 3 // len(labels)), list(THIRDS)
    return torch.from_numpy(groups), list(map(_plain, names))


def _shares(points: Tensor, weights: Tensor, groups: Tensor, count: int) -> Tensor:
    """Each column's share of variance that lies between groups, less what chance gives."""
    if not torch.allclose(weights, weights[0], atol=1e-6):  # mass has grown: compare quantiles
        points = _quantiles(points, weights).mT
        weights = points.new_ones(1, len(LEVELS))
    members = torch.nn.functional.one_hot(groups, count).double()
    means = torch.tensordot((members / members.sum(0)).T, points, 1)
    within, total = (
        weights[0] @ (points - centre).square().sum(0) for centre in (means[groups], points.mean(0))
    )
    ratio = (within / (len(points) - count)) / or_one(total / (len(points) - 1))
    return (1 - ratio).clamp_min(0) * (total > 0)


def _label(ax: Axes, name: str, curves: Tensor) -> None:
    """The far tails are cut, since they would squeeze the rest."""
    low, high = curves[:, 2].quantile(0.25).item(), curves[:, -3].quantile(0.75).item()
    if high > low:
        ax.set_xlim(low - (high - low) / 6, high + (high - low) / 6)
    ax.set(xlabel=name, ylim=(0, 1), yticks=[0, 0.5, 1])
    ax.locator_params("x", nbins=4)
    ax.ticklabel_format(axis="x", scilimits=(-2, 4))


@torch.no_grad()
def separation(
    maps: Any, labels: Any, columns: Sequence[str] | None = None, *, panels: int = 3
) -> Figure:
    """Draw which columns separate the classes, and how.

    Bars give the share of the maps' variance in each column that lies between the classes, beyond
    chance. For the leading columns, curves give each class's distribution, over its samples'.

    Args:
        maps: ``transformer.inverse_transform(embeddings)``, or a layer's or a model's ``inverse``.
        labels: One for each sample. Measurements are cut into thirds.
        columns: The columns' names, if the maps are not tables.
        panels: The number of columns that get curves.
    """
    (points, weights, names), (groups, classes) = _read(maps, columns), _groups(labels)
    if len(groups) != len(points) or not 1 < len(classes) < len(points):
        raise ValueError(
            f"There are {len(points)} maps, and {len(groups)} labels of {len(classes)} classes. "
            "Each map needs a label, and there must be more maps than classes, and two classes."
        )
    shares = _shares(points, weights, groups, len(classes))
    order = shares.argsort(descending=True, stable=True)[:20].tolist()
    shown = order[:panels]
    size = (3.6 + 2.7 * len(shown), max(3, 0.9 + 0.2 * len(order)))
    figure, (row,) = plt.subplots(
        1, 1 + len(shown), figsize=size, squeeze=False, layout="constrained"
    )
    row[0].barh(
        range(len(order)), shares[order].numpy(), color="0.4", tick_label=[names[k] for k in order]
    )
    row[0].set(xlabel="share of variance between classes", xlim=(0, 1))
    row[0].invert_yaxis()
    curves, lines = _quantiles(points[..., shown], weights), {}
    for place, ax in enumerate(row[1:]):
        for group, name in enumerate(classes):
            own, colour = curves[groups == group, place], f"C{group}"
            ax.plot(own[:THIN_LINES].T, LEVELS, color=colour, linewidth=0.5, alpha=0.3)
            (lines[name],) = ax.plot(own.mean(0), LEVELS, color=colour, linewidth=2, zorder=3)
        _label(ax, names[shown[place]], curves[:, place])
    if shown:
        row[1].set_ylabel("share of a sample below")
        figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)
    return figure


@torch.no_grad()
def modes(
    paths: PGA | TangentPCA | Sequence[Measures],
    grid: Sequence[int] | None = None,
    columns: Sequence[str] | None = None,
    *,
    cmap: str = "gray",
    spacing: Spacing = None,
    slices: Slices = None,
) -> Figure:
    """Draw a row for each component, from one end of its geodesic to the other.

    Args:
        paths: A fitted model, or for each component, measures along it.
        grid, cmap, spacing, slices: As in :func:`geodesic`.
        columns: The coordinates' names. With over three, a row shows the distributions of those
            that move most for their spread, from blue at one end to red at the other.
    """
    if isinstance(paths, PGA | TangentPCA):
        paths = [paths.geodesic(k, torch.linspace(0, 1, 5)) for k in range(paths.n_components)]
    dim, steps = paths[0].dim, len(paths[0])
    by_column = dim > 3 or (dim == 1 and grid is None)
    count = min(dim, 4) if by_column else steps
    figure, rows = panel_grid(len(paths), count, grid, slices)
    if by_column:
        figure.set_size_inches(2.2 * count + 0.4, 2 * len(paths) + 0.3)
    for number, (axes, path) in enumerate(zip(rows, paths, strict=True), 1):
        points, weights, names = _read(path, columns)
        if by_column:
            curves = _quantiles(points, weights)
            moves = (curves[-1] - curves[0]).norm(dim=1) / or_one(curves[steps // 2].std(1))
            for ax, column in zip(axes, moves.topk(count).indices.tolist(), strict=True):
                ax.set_prop_cycle(color=plt.get_cmap("coolwarm")(np.linspace(0, 1, steps)))
                ax.plot(curves[:, column].T, LEVELS)
                _label(ax, names[column], curves[:, column])
        else:
            geodesic(path, grid, axes, cmap=cmap, spacing=spacing, slices=slices)
        axes[0].set_ylabel(f"component {number}")
    if columns is not None and not by_column:
        roles = zip(names, ("down", "across", "as colour"), strict=False)
        figure.supxlabel(", ".join(f"{name} {role}" for name, role in roles), fontsize="medium")
    return figure
