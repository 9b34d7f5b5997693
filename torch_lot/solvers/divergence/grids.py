"""Two sides on grids that all rows share, for the solver for grids."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ...measures.lattice import Lattice, check_cells, find
from ...measures.numerics import less_mean
from ..contents import Contents
from ..entropic.grids import solving
from ..entropic.grids.image import Image
from ..entropic.grids.kernel import Coupling, Gaussian
from ..entropic.grids.sweeps import logs_of
from ..method import Pair
from ..settings import Settings
from .space import weights_of

STEADY = 0.05  # of a gradient: the most that it may change as the error falls tenfold
SINGLE, FINEST = 2e-5, 1e-11  # the least errors that each precision reaches


def lattice_of(points: Tensor) -> Lattice | None:
    """That of shared points ``(1, n, d)``, if they are all of its places, in order."""
    if points.dim() != 3 or len(points) != 1 or points.shape[2] not in (2, 3):
        return None
    contents = Contents.of(points, points[..., 0])
    return _whole_lattice(points) if contents is None else _remembered(contents)


@lru_cache(maxsize=4)
def _remembered(contents: Contents) -> Lattice | None:
    return _whole_lattice(contents.tensors()[0])


def _whole_lattice(points: Tensor) -> Lattice | None:
    if (found := find(points[0])) is None:
        return None
    check_cells(count := math.prod(found[0].shape))
    whole = count == points.shape[1] and bool((found[1].diff() == 1).all())
    return found[0] if whole else None


def _spread(values: Tensor, weights: Tensor) -> Tensor:
    return (less_mean(values, weights).square() * weights).sum(1).sqrt()


class Grids:
    """All rows go through each sweep together."""

    def __init__(
        self, pair: Pair, lattices: list[Lattice], blur: float, dtype: torch.dtype
    ) -> None:
        self.weights, self.dtype, device = weights_of(pair), dtype, pair.target.block.points.device
        self.points = [x.points(device).flatten(1)[None] / blur for x in lattices]
        self.gap = self.points[0].new_zeros(1, len(lattices[0].shape), 1)
        # The solver begins at a blur that suits measures of radius 1.
        unit = max(h * n for x in lattices for h, n in zip(x.step, x.shape, strict=True)) / 4
        self.lattices = [x.standardised([0.0] * len(x.shape), unit) for x in lattices]
        self.blur, self._logs = blur / unit, [logs_of(a) for a in self.weights]
        if self.blur > 1:  # the kernel is nearly flat, and float32 would lose its slopes
            self.dtype = torch.float64
        self._kernels = [
            [Gaussian(start, end, self.blur, self.dtype, device) for start in self.lattices]
            for end in self.lattices
        ]

    def answer(
        self, at: int, to: int, potential: Tensor, means: bool = False
    ) -> tuple[Tensor, Tensor]:
        logs = (self._logs[to] + potential).unflatten(1, self.lattices[to].shape)
        places = self.points[to].transpose(0, 1).unflatten(2, logs.shape[1:])
        logs, moved = self._kernels[at][to](logs, places.expand(-1, *logs.shape) if means else None)
        return logs.flatten(1).neg_(), moved.flatten(2).transpose(0, 1)

    def solve(
        self, rows: Tensor, start: Tensor | None, tol: float, max_iter: int
    ) -> tuple[Tensor, ...]:
        both = zip(self.lattices, self.weights, strict=True)
        first, second = (Image(x, a[rows].unflatten(1, x.shape)) for x, a in both)
        dtype = self.dtype if tol > SINGLE else torch.float64
        if start is None:
            found = solving.solve(first, second, self.blur, dtype, tol, max_iter)
        else:
            coupling = Coupling(first, second, self.blur, dtype)
            found = solving.refine(coupling, start.view_as(second.weights), tol, max_iter)
        return found.potential.flatten(1), found.error, found.iterations

    def settle(
        self, rows: Tensor, potential: Tensor, own: Tensor, settings: Settings
    ) -> tuple[Tensor, Tensor]:
        """By tighter and tighter goals."""
        potential, going = potential.clone(), torch.arange(len(rows), device=rows.device)
        goal, (was_idle, short) = settings.tol, rows.new_zeros(2, len(rows), dtype=torch.bool)
        while len(going) and (goal := goal / 10) > FINEST:
            before, weights = potential[going], self.weights[1][rows[going]]
            potential[going], error, steps = self.solve(
                rows[going], before, goal, settings.max_iter
            )
            short[going] = error > goal
            change, size = (_spread(potential[going] - x, weights) for x in (before, own[going]))
            # A row that had met the last goal already may have had only a little way to go.
            again = ((change > STEADY * size) | (steps == 1) | was_idle) & (error <= goal)
            going, was_idle = going[again], (steps == 1)[again]
        return potential, short
