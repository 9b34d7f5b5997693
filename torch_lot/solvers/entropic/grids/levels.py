"""Remove a residual at all scales at once (after Bramble, Pasciak and Xu).

On a grid the plan's links make a weighted Laplacian. Sinkhorn's step moves mass by about a blur, so
a residual that is ``k`` blurs wide needs a step ``k^2`` times as long. This adds such a step from
each coarser grid, and the number of iterations then hardly grows with the grid.
"""

from functools import lru_cache

import torch
from torch import Tensor

from ....measures.lattice import Lattice

GAIN = 0.03  # times the square of a cell's width in blurs; tents overlap, so it is well under 1
DAMPING = 1e-8  # curvature assumed on a plateau, relative to the reference's weights
FLOOR = 0.01  # of a cell's mean mass; it keeps the steps of nearly empty cells short


@lru_cache(maxsize=64)
def _tents(count: int, device: torch.device) -> Tensor:
    """Linear interpolation ``(count, coarse)`` from every other place."""
    fine, coarse = (torch.arange(n, device=device) for n in (count, count // 2 + 1))
    return (1 - (fine[:, None] / 2 - coarse).abs()).clamp_min(0).float()


def _along_axes(values: Tensor, matrices: list[Tensor | None]) -> Tensor:
    """Multiply each axis of ``(..., *shape)`` by its matrix ``(new, old)``, if it has one."""
    for axis, matrix in enumerate(matrices, values.dim() - len(matrices)):
        if matrix is not None and axis == values.dim() - 1:
            values = values @ matrix.T
        elif matrix is not None:
            shape = *values.shape[:axis], len(matrix), *values.shape[axis + 1 :]
            values = (matrix @ values.flatten(axis + 1)).view(shape)
    return values


class Levels:
    """The coarser grids of a lattice. Float32 is enough, since a step need not be exact."""

    def __init__(self, lattice: Lattice, blur: float, device: torch.device) -> None:
        step, shape = list(lattice.step), list(lattice.shape)
        blur = max(blur, min(step) / 2)  # a narrower one still links neighbouring cells
        self.rises: list[list[Tensor | None]] = []
        self.gains: list[float] = []
        while long := [h for h, n in zip(step, shape, strict=True) if n > 3]:
            halved = [n > 3 and h < 1.5 * min(long) for h, n in zip(step, shape, strict=True)]
            self.rises.append(
                [_tents(n, device) if own else None for n, own in zip(shape, halved, strict=True)]
            )
            self.gains.append(GAIN * (2 * min(long) / blur) ** 2)
            step = [h * (1 + own) for h, own in zip(step, halved, strict=True)]
            shape = [n // 2 + 1 if own else n for n, own in zip(shape, halved, strict=True)]
        self.falls = [[None if x is None else x.T for x in rise] for rise in self.rises]

    def steps(self, residuals: Tensor, mass: Tensor) -> Tensor:
        """The coarse grids' steps for residuals ``(k, ...)``, beside a mass ``(..., *shape)``."""
        values, steps = torch.cat([residuals, mass[None]]).float(), []
        for fall, gain in zip(self.falls, self.gains, strict=True):
            values = _along_axes(values, fall)
            floor = FLOOR * values[-1].mean(tuple(range(-len(fall), 0)), keepdim=True)
            steps.append(values[:-1] * (gain / (values[-1] + floor)))
        total = torch.zeros_like(values[:-1])
        for rise, own in zip(reversed(self.rises), reversed(steps), strict=True):
            total = _along_axes(total + own, rise)
        return total
