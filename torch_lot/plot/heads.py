"""Pictures of what linear heads find: the mean measure, moved along a direction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..measures import Measures
from ..measures.numerics import or_one
from ..measures.pixels import Spacing
from ..nn import LDA, LOTEmbedding, Ridge
from .panels import Slices, panel_grid, rendered, show
from .pictures import geodesic

STEPS = (-2, -1, 0, 1, 2)


def _paths(
    layer: LOTEmbedding, embeddings: Tensor, scores: Tensor, steps: Sequence[float]
) -> list[Measures]:
    """For each of the scores ``(B, k)``, the mean's channels as that score changes."""
    mean, scores = embeddings.mean(0), scores - scores.mean(0)
    patterns = (scores / scores.std(0)).nan_to_num().T @ (embeddings - mean) / (len(embeddings) - 1)
    moves = (mean + mean.new_tensor(steps)[:, None] * pattern for pattern in patterns)
    return [layer.inverse(each).to("cpu") for each in moves]


def _title(axes: Any, steps: Sequence[float]) -> None:
    for ax, step in zip(axes, steps, strict=False):
        ax.set_title(f"{step:+g} sd" if step else "mean", fontsize="medium")


@torch.no_grad()
def linear_head(
    layer: LOTEmbedding,
    weight: Tensor,
    embeddings: Tensor,
    grid: Sequence[int] | None = None,
    steps: Sequence[float] = STEPS,
    *,
    cmap: str = "gray",
    spacing: Spacing = None,
    slices: Slices = None,
) -> Figure:
    """Draw what a linear head has learned: the mean measure, moved along each class's weights.

    The weights are first multiplied by the embeddings' covariance. That gives the change in the
    data that goes with a higher score, whereas raw weights mostly cancel noise.

    Args:
        layer: The layer that made the embeddings. Its first channel is drawn.
        weight: ``(classes, features)``, acting on embeddings that are not standardised. For a
            classifier that is ``model.head.weight / model.standardize.deviation``.
        embeddings: ``(B, features)``, of some of the data.
        grid, cmap, spacing, slices: As in :func:`geodesic`.
        steps: The columns, in standard deviations of the class's score.
    """
    scores = (embeddings - embeddings.mean(0)) @ torch.atleast_2d(weight).T
    figure, rows = panel_grid(scores.shape[1], len(steps), grid, slices)
    for label, path in enumerate(_paths(layer, embeddings, scores, steps)):
        first = path[:: layer.settings.channels]
        geodesic(first, grid, rows[label], cmap=cmap, spacing=spacing, slices=slices)
        rows[label][0].set_ylabel(f"class {label}")
    _title(rows[0], steps)
    return figure


def _discriminants(embeddings: Tensor, labels: Any) -> tuple[Tensor, list[tuple[str, str]]]:
    """Scores ``(B, k)``, and the names of each one's low and high end."""
    labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels).reshape(-1)
    names, found = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        raise ValueError(f"A discriminant needs two different labels, not only {names.tolist()}.")
    if labels.dtype.kind == "f" and len(names) > 3:
        ridge = Ridge(embeddings.shape[1]).fit(
            embeddings, torch.tensor(labels).to(embeddings.device)
        )
        return ridge(embeddings), [("low", "high")]
    classes = torch.from_numpy(found).to(embeddings.device)
    scores = (
        LDA(embeddings.shape[1], len(names)).fit(embeddings, classes).transform(embeddings)[:, :3]
    )
    means = torch.stack([scores[classes == k].mean(0) for k in range(len(names))])
    signs = 1 - 2 * (means.argmin(0) > means.argmax(0))  # so that classes run in their order
    ends = zip((means * signs).argmin(0).tolist(), (means * signs).argmax(0).tolist(), strict=True)
    return scores * signs, [(str(names[low]), str(names[high])) for low, high in ends]


@torch.no_grad()
def discriminant(
    layer: LOTEmbedding,
    embeddings: Tensor,
    labels: Any,
    grid: Sequence[int],
    steps: Sequence[float] = (-1, -0.5, 0, 0.5, 1),
    *,
    cmap: str = "gray",
    spacing: Spacing = None,
    slices: Slices = None,
) -> Figure:
    """Draw what differs between groups of images: their mean, moved from one group to another.

    There is a row for each channel, and for each of up to three discriminant axes. Its last panel
    is the difference of its ends: red where the last has more mass, and blue where it has less.
    Below it is its peak, as a share of the row's grey scale. A picture is no test: any two groups
    differ somewhere, so cross-validate too.

    Args:
        layer: The layer that made the embeddings.
        embeddings: ``(B, features)``.
        labels: A class for each sample, by name or number; or a measurement, in floats.
        grid, cmap, spacing, slices: As in :func:`geodesic`.
        steps: The columns, in standard deviations of the discriminant's score. Two groups that
            it separates have their means near -1 and 1; far beyond, a map may fold.
    """
    if embeddings.shape[1:] != (layer.out_features,):
        raise ValueError(
            f"embeddings must be the layer's output, (B, {layer.out_features}), not "
            f"{tuple(embeddings.shape)}."
        )
    (scores, ends), channels = _discriminants(embeddings, labels), layer.settings.channels
    figure, rows = panel_grid(len(ends) * channels, len(steps) + 1, grid, slices)
    for number, path in enumerate(_paths(layer, embeddings, scores, steps)):
        drawn = [rendered(path[k::channels], grid, spacing, slices) for k in range(channels)]
        changes = torch.stack([panels[-1] - panels[0] for panels, _ in drawn])
        top = or_one(changes.abs().max())[None]  # one scale, so that a quiet channel is pale
        for channel, (panels, tops) in enumerate(drawn):
            axes = rows[number * channels + channel]
            show(axes[:-1], panels, tops, cmap)
            show(axes[-1:], changes[channel, None], top, "RdBu_r", signed=True)
            axes[-1].set_xlabel(f"up to {changes[channel].abs().max() / or_one(tops.max()):.1%}")
            axes[0].set_ylabel(f"channel {channel}" * (channels > 1))
        for ax, name in zip((axes[0], axes[-2]), ends[number], strict=True):
            ax.set_xlabel(name, parse_math=False)
    _title(rows[0], steps)
    rows[0][-1].set_title("difference", fontsize="medium")
    return figure
