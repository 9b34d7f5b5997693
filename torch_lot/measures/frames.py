"""Paint over a thin frame, or the dark edge that a scanner leaves, before the border is read."""

import torch
from torch import Tensor

DEPTH = 0.08  # the most of a side that a frame covers
SMALLEST = 20  # in a smaller picture, a line of pixels is too much of it to be a frame


def _lines(planes: Tensor, depths: list[int]) -> list[Tensor]:
    """For each side, its lines ``(b, depth + 1, length)`` from the outside in."""
    rows, columns = planes[:, : depths[0] + 1], planes[:, :, : depths[1] + 1].mT
    last_rows, last_columns = planes[:, -depths[0] - 1 :], planes[:, :, -depths[1] - 1 :].mT
    return [rows, last_rows.flip(1), columns, last_columns.flip(1)]


def without_frames(planes: Tensor) -> Tensor:
    """Pictures ``(b, *grid)``, in which the first clean line replaces a frame's lines.

    A frame is what fills much of an outermost line, and ends before a ring of clean background.
    That ring must hold an object; otherwise it may be the object, with a narrow margin.
    """
    if planes.dim() != 3 or min(planes.shape[1:]) < SMALLEST:
        return planes
    depths = [round(DEPTH * count) for count in planes.shape[1:]]
    sides = _lines(planes, depths)
    ring = torch.cat([sides[k][:, -1, depths[k < 2] : -depths[k < 2]] for k in range(4)], 1)
    level = ring.median(1).values[:, None, None]
    inside = planes[:, depths[0] : -depths[0], depths[1] : -depths[1]]
    contrast = (inside.amax((1, 2), True) - level).maximum(level - inside.amin((1, 2), True))
    bare = ((ring[:, None] - level).abs() <= 0.25 * contrast).float().mean((1, 2)) > 0.8
    widths = []
    for k, lines in enumerate(sides):
        middle = lines[..., depths[k < 2] : -depths[k < 2]]
        covered = ((middle - level).abs() > 0.25 * contrast).float().mean(2)
        framed = bare & (contrast[:, 0, 0] > 0) & (covered[:, 0] > 0.5) & (covered[:, -1] < 0.4)
        widths.append((covered >= 0.4).cumprod(1).sum(1) * framed)
    if not len(framed := torch.stack(widths).any(0).nonzero()[:, 0]):
        return planes
    planes = planes.clone()
    for axis, (first, last) in enumerate((widths[:2], widths[2:]), 1):
        places = torch.arange(planes.shape[axis], device=planes.device)
        places = places.clamp(first[framed, None], len(places) - 1 - last[framed, None])
        planes[framed] = planes[framed].take_along_dim(places.unsqueeze(3 - axis), axis)
    return planes
