"""Sort shared points along each direction, once, and run their rows through the kernels."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...measures.numerics import or_one, through_normalising
from ..exact.quantile import order_of
from ..jit.lanes import LANES
from ..jit.threads import arrays, share
from ..tiling.rows import EMPTY, NEEDS_FALLBACK, SUCCESS, plain
from .method import Sliced
from .shared import pull_back_lines, solve_lines
from .tiles import tile_rows

GROUP = 2**23  # projections that are held at a time; if that is all of them, they are remembered
RUN = 2**19  # weights that are tiled at a time, so that they stay in cache
FEW = LANES // 4  # rows; under this many, their slices fill the lanes better than they do


class Given(NamedTuple):
    """Rows on the same points."""

    points: Tensor  # (n, d), float64
    weights: Tensor  # (rows, n)
    directions: Tensor  # (slices, d), float64

    def runs(self) -> list[slice]:
        """Whole tiles of rows."""
        length = max(RUN // len(self.points) // LANES, 1) * LANES
        return [slice(start, start + length) for start in range(0, len(self.weights), length)]


class Lines(NamedTuple):
    """The points along some of the directions."""

    slices: slice
    orders: ndarray  # (slices, n)
    x: ndarray  # (slices, n), in those orders


def _sorted(points: Tensor, directions: Tensor, slices: slice) -> Lines:
    x = directions[slices] @ points.T
    order = order_of(x)
    return Lines(slices, order.int().numpy(), x.gather(1, order).numpy())


@lru_cache(maxsize=2)
def _remembered(points: bytes, directions: bytes, dim: int) -> Lines:
    x, y = (np.frombuffer(each).reshape(-1, dim).copy() for each in (points, directions))
    return _sorted(torch.from_numpy(x), torch.from_numpy(y), slice(None))


def _lines(given: Given) -> Iterable[Lines]:
    points, _, directions = given
    length = max(GROUP // len(points), 1)
    if length >= len(directions) and points.shape[1] <= 3:
        return [
            _remembered(points.numpy().tobytes(), directions.numpy().tobytes(), points.shape[1])
        ]
    starts = range(0, len(directions), length)
    return (_sorted(points, directions, slice(start, start + length)) for start in starts)


class Run:
    """Some rows' weights ``(b, n)``, as :mod:`.shared` takes them."""

    def __init__(self, weights: Tensor, slices: int, quantiles: int) -> None:
        self.weights = plain(weights, torch.float64 if weights.itemsize > 4 else torch.float32)
        (rows, length), lit = weights.shape, np.empty((0, 0), np.uint8)
        if rows < min(FEW, slices):
            strips = max(-(-slices // LANES), -(-torch.get_num_threads() // rows))
            self.tiles, abreast = self.weights[..., None], -(-slices // strips)
            self.mass, lack = self.weights.sum(1, dtype=np.float64), -self.weights.min(1)
        else:
            count, abreast = -(-rows // LANES), 1
            self.tiles = torch.from_numpy(self.weights).new_empty(count, length, LANES).numpy()
            marks, sums = np.empty((count, length), np.uint8), np.empty((2, count * LANES))
            share(tile_rows, range(count), 8 * length, self.weights, self.tiles, marks, sums)
            self.mass, lack = sums[:, :rows]
            lit = marks if np.count_nonzero(marks) < 0.85 * marks.size else lit
        usable = (lack <= 0) & (self.mass < np.inf)
        done = usable & (self.mass > 1e-290)
        self.outcomes = np.where(
            done, SUCCESS, np.where(usable & (self.mass == 0), EMPTY, NEEDS_FALLBACK)
        )
        scales = np.zeros((len(self.tiles), self.tiles.shape[2]))
        np.divide(quantiles, self.mass, out=scales.ravel()[:rows], where=done)
        self.arguments, self.strips = (self.tiles, scales, abreast, lit), -(-slices // abreast)

    def by_row(self, parts: Tensor) -> Tensor:
        """The sums ``(rows, ..., n)`` of ``(tiles, parts, ..., n, width)``."""
        return parts.sum(1).movedim(-1, 1).flatten(0, 1)[: len(self.mass)]


def solve(method: Sliced, given: Given, out: ndarray) -> ndarray:
    """Fill in the values ``(rows, slices, quantiles)``; return the outcomes."""
    outcomes, unit = np.full(len(out), NEEDS_FALLBACK, np.int8), method.unit(out.shape[1])
    for lines in _lines(given):
        if not np.isfinite(lines.x[:, [0, -1]]).all():  # NaN is sorted last
            return np.full_like(outcomes, NEEDS_FALLBACK)
        for rows in given.runs():
            run = Run(given.weights[rows], len(lines.x), method.quantiles)
            items, own = range(len(run.tiles) * run.strips), out[rows, lines.slices]
            share(solve_lines, items, 8 * len(given.points), lines[1:], run.arguments, unit, own)
            outcomes[rows] = run.outcomes
    return outcomes


def pull_back(method: Sliced, given: Given, slopes: ndarray, totals: tuple[ndarray, ...]) -> None:
    """Add to each row's gradients of the points, weights and directions, if they have any room."""
    (length, dim), unit = given.points.shape, method.unit(slopes.shape[1])
    points, weights, turns = map(torch.from_numpy, totals)
    points, weights = points.view(-1, length, dim), weights.view(-1, length)
    x, directions = arrays(given.points, given.directions)
    for lines in _lines(given):
        for rows in given.runs():
            run = Run(given.weights[rows], len(lines.x), method.quantiles)
            (count, _, width), own_weights = run.tiles.shape, torch.from_numpy(run.weights)
            parts = min(-(-torch.get_num_threads() // count), run.strips)
            moves = own_weights.new_zeros(count, parts, dim if len(points) else 0, length, width)
            gains = own_weights.new_zeros(count, parts, length if len(weights) else 0, width)
            own = x, directions[lines.slices], slopes[rows, lines.slices]
            out = moves.numpy(), gains.numpy(), turns[rows, lines.slices].numpy()
            items, cost = range(count * parts), 8 * length * run.strips // parts
            share(pull_back_lines, items, cost, lines[1:], run.arguments, unit, own, out)
            if len(points):
                points[rows] += run.by_row(moves).mT
            if len(weights):
                mass = torch.from_numpy(run.mass)[:, None]
                found = run.by_row(gains) * method.quantiles
                weights[rows] += through_normalising(found, own_weights / or_one(mass), mass)
