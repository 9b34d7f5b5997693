"""Measures as panels of pixels: signals, pictures, and the slices of volumes."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

from ..measures import Measures
from ..measures.meshes import grid_of, spacing_of
from ..measures.numerics import or_one
from ..measures.pixels import Spacing, pixel_steps

Slices = Sequence[tuple[int, int]] | None


def panel_grid(
    rows: int, columns: int, grid: Sequence[int] | None, slices: Slices
) -> tuple[Figure, Any]:
    """A figure and its axes ``(rows, columns)``, large enough to show every pixel."""
    side = 1.3 if grid is None else min(max(max(grid) / 90, 1.3), 3)
    stacked = len(slices or grid) if grid is not None and len(grid) == 3 else 1
    size = (side * columns + 0.3, side * rows * stacked + 0.4)
    return plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")


def _squared(planes: Tensor, steps: Sequence[float], unit: float) -> Tensor:
    """Planes ``(B, H, W)`` with square pixels of this side."""
    size = [round(count * step / unit) for count, step in zip(planes.shape[1:], steps, strict=True)]
    return functional.interpolate(planes[:, None], size, mode="bilinear")[:, 0]


def _stacked(volumes: Tensor, steps: list[float], slices: Sequence[tuple[int, int]]) -> Tensor:
    """Slices of volumes ``(B, D, H, W)``, each below the last."""
    planes = []
    for axis, index in slices:
        if axis not in range(3) or index not in range(volumes.shape[axis + 1]):
            raise ValueError(
                f"A volume of {tuple(volumes.shape[1:])} has no slice {(axis, index)}."
            )
        own = steps[:axis] + steps[axis + 1 :]
        planes.append(_squared(volumes.select(axis + 1, index), own, min(steps)))
    margins = [max(each.shape[2] for each in planes) - plane.shape[2] for plane in planes]
    both = zip(planes, margins, strict=True)
    return torch.cat([functional.pad(plane, (k // 2, k - k // 2)) for plane, k in both], 1)


def _typical(image: Tensor) -> Tensor:
    """The value such that brighter pixels hold half of the mass."""
    values = image.flatten().abs().sort().values
    return values[(values.cumsum(0) < values.sum() / 2).sum()]


def rendered(
    measures: Measures, grid: Sequence[int], spacing: Spacing, slices: Slices
) -> tuple[Tensor, Tensor]:
    """A panel for each measure, and the value ``(B,)`` at which each one's colours end."""
    if slices is not None and len(grid) != 3:
        raise ValueError(f"slices are for volumes, not for a grid of {tuple(grid)}.")
    if slices is not None and not all(isinstance(each, Sequence) for each in slices):
        raise ValueError(f"slices must be a list of (axis, index) pairs, not {slices}.")
    storage, origin = measures.storage, measures._origin
    mesh = grid_of(storage, origin)
    spacing = spacing_of(storage, origin, mesh, grid) if spacing is None else spacing
    images, steps = measures.to_images(grid, spacing=spacing)[:, 0], pixel_steps(grid, spacing)
    is_mesh = mesh is not None
    if len(grid) == 3 and (is_mesh or slices is not None):
        images = _stacked(images, steps, slices or [(k, n // 2) for k, n in enumerate(grid)])
    elif len(grid) > 1:
        images = _squared(images.sum(1) if len(grid) == 3 else images, steps[-2:], min(steps[-2:]))

    def top(values: Tensor) -> Tensor:
        """A few dense spots would dim the rest."""
        lit = values[values >= values.max() / 100]
        return lit.kthvalue(int((0.995 if is_mesh else 0.9) * (len(lit) - 1)) + 1).values

    if origin is not None and origin.has_mass:  # brightness means something
        return images, top(images).expand(len(images))
    if is_mesh:  # brightness is unknown, so neither a spot nor a larger size may dim a panel
        typical = or_one(torch.stack([_typical(image) for image in images]))
        return images, typical * top(images.flatten(1) / typical[:, None])
    return images, torch.stack([top(image) for image in images])


def show(
    axes: Sequence[Axes], panels: Tensor, tops: Tensor, cmap: str, signed: bool = False
) -> None:
    """Draw each panel on its axes."""
    for ax, panel, top in zip(axes, panels.numpy(), tops.tolist(), strict=True):
        if panel.ndim == 1:
            ax.plot(panel, color="black")
        else:
            ax.imshow(panel, cmap=cmap, vmin=-top * signed, vmax=top)
        ax.set(xticks=[], yticks=[])
