"""Pictures of maps and geodesics.

Two-dimensional points are drawn as images are, with the first coordinate running down.
"""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from ..embedding.transport import UnbalancedTransport
from ..measures import Measures, MeasuresLike, as_measures
from ..measures.pixels import Spacing
from ..nn import LOTEmbedding
from .panels import Slices, panel_grid, rendered, show


def _scatter(ax: Axes, measure: Measures, limits: Tensor) -> None:
    """One measure, as points within ``limits`` (2, d)."""
    points, weights = measure.points[0].numpy(), measure.weights[0].numpy()
    if measure.dim == 1:
        ax.hist(
            points[:, 0], 30, range=tuple(limits[:, 0].tolist()), weights=weights, color="black"
        )
    else:
        colours = points[:, 2] if measure.dim > 2 else "black"
        sizes = weights / weights.max() * min(12, 3000 / len(weights))
        ax.scatter(points[:, 1], points[:, 0], sizes, colours, linewidths=0)
        ax.set(xlim=limits[:, 1].tolist(), ylim=limits[:, 0].flip(0).tolist(), aspect="equal")
    ax.set(xticks=[], yticks=[])


@torch.no_grad()
def geodesic(
    measures: MeasuresLike,
    grid: Sequence[int] | None = None,
    axes: Sequence[Axes] | None = None,
    *,
    cmap: str = "gray",
    spacing: Spacing = None,
    slices: Slices = None,
) -> Figure:
    """Draw a row of measures, such as ``model.geodesic(0, t)`` or ``layer.inverse(path)``.

    Args:
        measures: One for each panel.
        grid: Draw them as images on this grid, placed as images are. By default they are points,
            coloured by a third coordinate if any.
        axes: Where to draw; a new figure by default.
        cmap: The images' colour map. Mass is bright, as it is in a tensor; ``"gray_r"`` is ink.
        spacing: The step between the pixels, if the images had one.
        slices: Those of a volume to draw, as ``(axis, index)``. By default they are the middle one
            of each axis; or for points that came from no grid, the sum along the first.
    """
    measures = as_measures(measures).detach().to("cpu")
    row = panel_grid(1, len(measures), grid, slices)[1][0] if axes is None else axes
    if grid is not None:
        show(row, *rendered(measures, grid, spacing, slices), cmap)
    else:
        low, high = measures.points[measures.weights > 0].aminmax(dim=0)
        margin = (high - low).max().clamp_min(1e-30) / 20
        for ax, measure in zip(row, measures, strict=True):
            _scatter(ax, measure, torch.stack([low - margin, high + margin]))
    return row[0].figure  # type: ignore[return-value]


@torch.no_grad()
def transport_map(layer: LOTEmbedding, x: MeasuresLike, ax: Axes | None = None) -> Figure:
    """Draw the first measure of a 2-D batch, the first reference, and the map as arrows.

    As in images, the first coordinate runs down and the second across. An unbalanced layer's
    reference points have areas in proportion to their growth.
    """
    measures = as_measures(x)
    if measures.dim != 2:
        raise ValueError(f"Only maps in the plane can be drawn, not those of {measures}.")
    moved = layer.transport(measures[: layer.settings.channels])
    ends = moved.maps[0, 0].cpu().flip(1)
    areas = 8 * moved.growth[0, 0].cpu().numpy() if isinstance(moved, UnbalancedTransport) else 8
    target, starts = measures[0].to("cpu"), layer.reference_points[0].cpu().flip(1)
    ax = ax or plt.subplots(figsize=(4, 4), layout="constrained")[1]
    present = target.weights[0] > 0
    weights = target.weights[0, present]
    sizes = 40 * weights / weights.max()
    down, across = target.points[0, present].T.numpy()
    ax.scatter(across, down, s=sizes, c="0.7", label="target")
    ax.scatter(starts[:, 0], starts[:, 1], s=areas, c="tab:blue", label="reference")
    ax.quiver(*starts.T, *(ends - starts).T, angles="xy", scale_units="xy", scale=1, width=0.004)
    ax.set(xticks=[], yticks=[], aspect="equal")
    ax.yaxis.set_inverted(True)
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, fontsize="small", frameon=False)
    return ax.figure  # type: ignore[return-value]
