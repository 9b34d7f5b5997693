"""Find the grid that a measure's points lie on, if there is one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

OFF = 1e-3  # of a step: how far from its place rounding may have left a point
MOST_CELLS = 2**26
EMPTIEST = 512  # cells for each point; a grid that is emptier has no advantage


class Lattice(NamedTuple):
    """Evenly spaced places along each axis."""

    origin: tuple[float, ...]
    step: tuple[float, ...]
    shape: tuple[int, ...]

    def axes(self, device: torch.device) -> list[Tensor]:
        """Each axis's coordinates, in float64."""
        each = zip(self.origin, self.step, self.shape, strict=True)
        return [x + h * torch.arange(n, dtype=torch.float64, device=device) for x, h, n in each]

    def points(self, device: torch.device) -> Tensor:
        """All the places ``(d, *shape)``."""
        return torch.stack(torch.meshgrid(*self.axes(device), indexing="ij"))

    def summed(self, values: Tensor, places: Tensor) -> Tensor:
        """Values ``(..., n)`` added up at their flat places ``(n,)``, as ``(..., *shape)``."""
        flat = values.new_zeros(*values.shape[:-1], math.prod(self.shape))
        return flat.index_add_(-1, places, values).unflatten(-1, self.shape)

    def standardised(self, centre: list[float], scale: float) -> "Lattice":
        """The same grid in other units."""
        origin = tuple((x - c) / scale for x, c in zip(self.origin, centre, strict=True))
        return Lattice(origin, tuple(h / scale for h in self.step), self.shape)


def _axis(values: Tensor) -> tuple[float, float, Tensor] | None:
    """The origin, the step and each value's place. Some two points in a row must be neighbours."""
    low, high = (each.item() for each in values.aminmax())
    gaps = values.diff().abs_()
    if not math.isfinite(high - low) or high == low:
        return None
    least = gaps.masked_fill_(gaps == 0, math.inf).min()
    count = round((high - low) / gaps[gaps < 1.01 * least].mean().item())  # rounding averages out
    if count > EMPTIEST * len(values):
        return None
    steps = (values - low).mul_(count / (high - low))
    places = steps.round()
    return (
        (low, (high - low) / count, places.long())
        if steps.sub_(places).abs_().max() < OFF
        else None
    )


def find(points: Tensor) -> tuple[Lattice, Tensor] | None:
    """The least lattice that holds points ``(n, d)``, and each one's flat place ``(n,)`` in it."""
    origin, step, shape = [], [], []
    flat = points.new_zeros((), dtype=torch.int64)
    for values in points.T if len(points) > 1 else ():
        if (axis := _axis(values.double())) is None:
            return None
        origin.append(axis[0])
        step.append(axis[1])
        shape.append(int(axis[2].max()) + 1)
        flat = flat * shape[-1] + axis[2]
    if not shape or math.prod(shape) > EMPTIEST * len(points):
        return None
    return Lattice(tuple(origin), tuple(step), tuple(shape)), flat


def check_cells(count: int) -> None:
    """Refuse a grid that is too large to transport."""
    if count > MOST_CELLS:
        raise ValueError(
            f"Transport between grids takes at most {MOST_CELLS:,} pixels each, such as 406^3, "
            f"not {count:,}. Crop or shrink the images."
        )
