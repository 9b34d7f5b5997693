"""Where pixels lie, and how to draw a measure on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .hosting import widest_float
from .modes import is_capturing_graph, is_plain_eager

Spacing = float | Sequence[float] | None

MAX_CACHED_GRIDS = 64
MAX_CACHED_COORDINATES = 2**22  # of all grids together: 32 MiB
# No entry is ever evicted, because a captured CUDA graph or another stream may still read it.
_center_cache: dict[tuple[torch.Size, torch.device], Tensor] = {}


def pixel_steps(grid: Sequence[int], spacing: Spacing) -> list[float]:
    """The distance between neighbours on each axis. By default the longest side spans [-1, 1]."""
    if not grid or min(grid) < 1:
        raise ValueError(f"A grid needs at least one pixel on each axis, not {tuple(grid)}.")
    if spacing is None:
        spacing = 2 / max(grid)
    steps = [spacing] * len(grid) if isinstance(spacing, (int, float)) else list(spacing)
    if len(steps) != len(grid) or not all(0 < step < float("inf") for step in steps):
        raise ValueError(
            f"spacing must be one positive step, or one for each axis of {tuple(grid)}, "
            f"not {spacing}."
        )
    return [float(step) for step in steps]


def pixel_centres(
    grid: Sequence[int], spacing: Spacing, device: torch.device | None = None
) -> Tensor:
    """The centres ``(pixels, len(grid))`` in array order, about the origin.

    They are as precise as can be, so that equal distances on the grid stay equal.
    """
    options: dict[str, Any] = {"dtype": widest_float(device), "device": device}
    axes = [
        torch.arange(0.5 - count / 2, count / 2, **options).mul_(step)
        for count, step in zip(grid, pixel_steps(grid, spacing), strict=True)
    ]
    return torch.cartesian_prod(*axes).view(-1, len(grid))


def get_cached_pixel_centers(images: Tensor) -> Tensor | None:
    """Get the read-only default centers ``(1, pixels, d)`` of ``images`` ``(B, C, *grid)``.

    Return None outside plain eager mode, and for a new grid during graph capture or if the cache is
    full.
    """
    if not is_plain_eager(images):
        return None
    key = grid, device = images.shape[2:], images.device
    if (centers := _center_cache.get(key)) is not None:
        return centers
    entries = list(_center_cache.values())
    coordinate_count = grid.numel() * len(grid) + sum(entry.numel() for entry in entries)
    is_full = len(entries) >= MAX_CACHED_GRIDS or coordinate_count > MAX_CACHED_COORDINATES
    if is_full or is_capturing_graph():
        return None
    with torch.inference_mode(False):
        # The copy blocks until it is complete, so that any stream can read the result.
        centers = pixel_centres(grid, None, torch.device("cpu"))[None].to(device)
    return _center_cache.setdefault(key, centers)
