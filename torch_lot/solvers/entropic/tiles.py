"""The entropic plan in plain torch, in tiles of target points so that memory stays bounded."""

import math
from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from ...measures.numerics import BITS, FLUSH, or_one
from ..standardising import Standardised
from .problem import MEMORY_BUDGET, P, Problem

# Shares below this are zero where they are multiplied in pairs, to stay clear of denormals.
PAIRED_FLOOR = {torch.float32: 1e-14, torch.float64: 1e-100}


def tile_entries(device: torch.device) -> int:
    """How many entries to work on at once: a cache's worth on CPU, far more on a GPU."""
    return 2**20 if device.type == "cpu" else 2**24


def split(problem: P) -> Iterator[tuple[slice, P]]:
    """Cut a problem into runs of rows that fill a tile, or into single rows."""
    return problem.split(tile_entries(problem.target.points.device))


class Tiles:
    """Shares ``softmax_j(<x_i, slopes_j> + logits_j)``: how each target point splits its mass.

    Iterating gives slices of the target's points, each with its ``(b, m, points)`` of shares.
    They are kept if they fit half of the memory budget, and computed anew each time otherwise.
    This is also a :class:`~torch_lot.solvers.entropic.ascent.Kernel`.
    """

    def __init__(self, target: Standardised, floor: float = math.exp(-FLUSH)) -> None:
        self.target, self.floor = target, floor

    @classmethod
    def of_solution(cls, problem: Problem, potentials: Tensor) -> "Tiles":
        """The shares at the potentials ``(b, m)`` that solve a problem."""
        tiles = cls(problem.target, floor=PAIRED_FLOOR[potentials.dtype])
        reference, epsilon = problem.reference, problem.epsilon
        tiles.build(reference.points / epsilon, potentials / epsilon + reference.weights.log())
        return tiles

    def build(self, slopes: Tensor, logits: Tensor) -> None:
        """Fix the shares, from slopes ``(b, d, m)`` and logits ``(b, m)``."""
        self.slopes, self.logits = slopes.mT.expand(len(logits), -1, -1), logits[..., None]
        size = logits.numel() * self.target.weights.shape[1] * logits.element_size()
        self.kept: list[tuple[slice, Tensor]] = []
        if size <= MEMORY_BUDGET // 2:
            self.kept = list(self._compute())

    def parts(self) -> list[slice]:
        """The target's points that each tile has."""
        points = self.target.points
        length = max(tile_entries(points.device) // self.logits.numel(), 64)
        return [slice(start, start + length) for start in range(0, points.shape[2], length)]

    def scores(self, part: slice) -> Tensor:
        """One tile's arguments of the softmax, as powers of two."""
        points = self.target.points[..., part]
        return torch.baddbmm(self.logits, self.slopes, points, beta=BITS, alpha=BITS)

    def _softmax(self, part: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The shares, and the largest score and the sum ``(b, 1, points)`` that were taken off.

        In place, and clear of denormals, this is over twice as fast as torch's.
        """
        scores = self.scores(part)
        top = scores.amax(1, keepdim=True)
        terms = torch.threshold_(scores.sub_(top), math.log2(self.floor), -math.inf).exp2_()
        total = terms.sum(1, keepdim=True)
        return terms.mul_(total.reciprocal()), top, total

    def _compute(self) -> Iterator[tuple[slice, Tensor]]:
        return ((part, self._softmax(part)[0]) for part in self.parts())

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        return iter(self.kept) if self.kept else self._compute()

    def sums(self, scaling: Tensor, moments: bool) -> Tensor:
        """See :meth:`torch_lot.solvers.entropic.ascent.Kernel.sums`."""
        points, weights = self.target.points, self.target.weights
        sums = scaling.new_zeros(len(scaling), 1 + moments * points.shape[1], scaling.shape[1])
        for part, shares in self:
            u = weights[:, None, part] / (scaling[:, None] @ shares)
            sums += (torch.cat([u, u * points[..., part]], 1) if moments else u) @ shares.mT
        return sums


def maps_at(problem: Problem, potentials: Tensor) -> Tensor:
    """The maps ``(b, m, d)`` that go with some potentials."""
    parts = []
    for rows, part in split(problem.weighty()):
        weights = part.target.weights[:, None]
        moments = torch.cat([weights, weights * part.positions()], 1).mT
        tiles = Tiles.of_solution(part, potentials[rows])
        sums = reduce(torch.add, (shares @ moments[:, some] for some, shares in tiles))
        parts.append(sums[..., 1:] / or_one(sums[..., :1]))
    return torch.cat(parts)
