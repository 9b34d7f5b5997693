"""Draw the image of a grid under a map, an axis at a time (after Catmull and Smith).

Along a line of the grid, each cell reaches halfway to where its neighbours went, and gives its mass
to the pixels that it covers. The cells tile the line, so however the map stretches, there are no
holes and no grain. The other coordinates go along with the mass, for the next axis to use.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .numerics import or_one

TEAR = 3.0  # a gap that is this many times its neighbour is a tear, which no cell reaches across
STEEPEST = 2.0  # shear that is followed within a cell
THINNEST = 1e-3  # in pixels
DUST = 1e-11  # of a line's heaviest cell: what rounding leaves in a running sum


def differences(values: Tensor, lit: Tensor, lone: float) -> tuple[Tensor, Tensor]:
    """From each cell's previous neighbour along the last axis, and to its next.

    Where one of them is not lit the other stands in for it, and where neither is, ``lone`` does.
    """
    gaps, linked = values.diff(), lit[..., 1:] & lit[..., :-1]
    before, after = pad(gaps, (1, 0)), pad(gaps, (0, 1))
    has_before, has_after = pad(linked, (1, 0)), pad(linked, (0, 1))
    before = before.where(has_before, after.where(has_after, lone))
    return before, after.where(has_after, before)


def _untorn(own: Tensor, other: Tensor) -> Tensor:
    most = TEAR * other.abs() + 1
    return own.clamp(-most, most)


def _tilt(mass: Tensor) -> Tensor:
    """The share by which a cell's far half outweighs the mean. It makes no new peak or dip."""
    steps = pad(mass, (1, 1)).diff()
    before, after = steps[..., :-1], steps[..., 1:]
    slope = 2 * (before * after).clamp_min(0) / or_one(before + after)  # van Leer's
    return slope / (4 * or_one(mass))


def _deposit(values: Tensor, starts: Tensor, ends: Tensor, count: int) -> Tensor:
    """Spread ``(k, ..., n)`` evenly over intervals, on pixels that span [0, count]."""
    low = starts.minimum(ends).clamp(0, count - THINNEST)
    high = starts.maximum(ends).clamp_max(count).maximum(low + THINNEST)
    density, changes = values / (high - low), values.new_zeros(*values.shape[:-1], count + 2)
    for edge, change in ((low, density), (high, -density)):
        pixel = edge.detach().floor()
        late, index = change * (edge - pixel), pixel.long().expand_as(change)
        changes = changes.scatter_add(-1, index, change - late).scatter_add(-1, index + 1, late)
    return changes.cumsum(-1)[..., :count]


def _along_last(mass: Tensor, places: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Move the mass to its first coordinate. Returns it, and the other coordinates there."""
    lit, tilt = mass > 0, _tilt(mass)
    centre, others = places[0], places[1:]
    gaps, slides = differences(centre, lit, 1.0), differences(others, lit, 0.0)
    moved = mass.new_zeros(())
    for side, sign in enumerate((-1, 1)):
        half = mass * (1 + sign * tilt) / 2
        reach = sign * _untorn(gaps[side], gaps[1 - side]) / 2
        slide = sign * _untorn(slides[side], slides[1 - side]) / 2
        # Under shear the other coordinates change along the cell, so a line is carried for each.
        slopes = (slide / or_one(reach)).clamp(-STEEPEST, STEEPEST)
        levels = others + slide / 2 - slopes * (centre + reach / 2)
        values = torch.cat([half[None], half * levels, half * slopes])
        moved = moved + _deposit(values, centre, centre + reach, count)
    mass = moved[0] * (moved[0] > DUST * mass.detach().amax(-1, keepdim=True))
    levels, slopes = (moved[1:] / or_one(mass)).unflatten(0, (2, len(others)))
    return mass, levels + slopes * (torch.arange(count, device=mass.device) + 0.5)


def _smoothed(images: Tensor, variances: Tensor) -> Tensor:
    """Neighbours along each axis even out a share of their difference."""
    shares = variances.view(-1, *[1] * (images.dim() - 1)) / 2
    for axis in range(1, images.dim()):
        flow = (images.diff(dim=axis) * shares).movedim(axis, -1)
        images = images + (pad(flow, (0, 1)) - pad(flow, (1, 0))).movedim(-1, axis)
    return images


def warp(mass: Tensor, places: Tensor, grid: Sequence[int], variances: Tensor) -> Tensor:
    """The images ``(b, *grid)`` of cells ``(b, *shape)`` that went to places ``(d, b, *shape)``.

    All are float64. Places are in pixels, from an image's corner. The images are then smoothed by
    ``variances`` ``(b,)`` of up to half a squared pixel.
    """
    if len(lit := mass.any(0).nonzero()):
        box = tuple(map(slice, lit.amin(0).tolist(), (lit.amax(0) + 1).tolist()))
        mass, places = mass[:, *box], places[:, :, *box]
    for count in grid:
        mass, places = _along_last(mass.movedim(1, -1), places.movedim(2, -1), count)
    return _smoothed(mass, variances)
