"""Two sides on points of their own, for the entropic back ends."""

from dataclasses import replace

import torch
from torch import Tensor

from ...measures.numerics import BITS
from ..entropic import backends, settling
from ..entropic.problem import Problem
from ..entropic.tiles import tile_entries
from ..method import Pair
from ..settings import Settings
from ..standardising import Standardised
from .space import weights_of

BLUR = 0.1  # at which the back ends solve; each row's points are scaled to make that its own
# Scores over epsilon that float32 serves. Its rounding must be far below the tolerance, and far
# below the scores' own differences.
SCORES = 0.1, 1e3


def _as_given(points: Tensor, weights: Tensor) -> Standardised:
    """Centred points ``(b, d, n)`` for a back end, at the size that they have."""
    points, ones = points * weights[:, None].sign(), weights.new_ones(len(weights), 1, 1)
    squares, usable = points.square().sum(1), ones.view(-1).bool()
    sizes = (squares * weights).sum(1), squares.amax(1).sqrt()
    return Standardised(
        points, weights, 0 * points[..., :1], ones, ones[:, 0], *sizes, usable, usable
    )


class Clouds:
    """Each side is centred. Moving one by ``gap`` adds just ``|gap|^2 / 2`` to the divergence."""

    def __init__(self, pair: Pair, blur: float, dtype: torch.dtype, settings: Settings) -> None:
        self.weights, self.backend, centres, self.points = (
            weights_of(pair),
            settings.backend,
            [],
            [],
        )
        for side, weights in zip(pair[:2], self.weights, strict=True):
            points = side.block.points.double().mT.nan_to_num(0, 0, 0)
            centres.append((points * weights[:, None]).sum(2, keepdim=True))
            self.points.append((points - centres[-1]) / blur)
        self.gap = (centres[0] - centres[1]) / blur
        self._halves = [x.square().sum(1) / 2 for x in self.points]
        sides = zip(self._halves, self.weights, strict=True)
        widest = torch.maximum(*((x * a.sign()).amax(1) for x, a in sides))
        self.dtype = (
            dtype if SCORES[0] < widest.min() <= widest.max() < SCORES[1] else torch.float64
        )

    def answer(
        self, at: int, to: int, potential: Tensor, means: bool = False
    ) -> tuple[Tensor, Tensor]:
        logits = (self.weights[to].log() + potential - self._halves[to])[:, None]
        level = logits.amax(2)
        logits = ((logits - level[..., None]) * BITS).to(self.dtype)
        x = self.points[at].mT.to(self.dtype)
        y = (self.points[to] * self.weights[to][:, None].sign()).to(self.dtype)
        logs, moved = potential.new_empty(x.shape[:2]), x.new_empty(x.shape if means else (0, 0, 0))
        length = max(tile_entries(x.device) // 4 // y.shape[2], 1)
        count = max(length // x.shape[1], 1)
        for first in range(0, len(x), count):
            for start in range(0, x.shape[1], length):
                rows, part = slice(first, first + count), slice(start, start + length)
                scores = torch.baddbmm(logits[rows], x[rows, part], y[rows], alpha=BITS)
                top = scores.amax(2, keepdim=True)
                terms = scores.sub_(top).clamp_min_(-100).exp2_()
                total = terms.sum(2, keepdim=True)
                logs[rows, part] = (top.double() / BITS + total.log())[..., 0]
                if means:
                    moved[rows, part] = terms @ y[rows].mT / total
        return self._halves[at] - level - logs, moved.mT.double()

    def _problem(self, rows: Tensor, dtype: torch.dtype, tol: float, max_iter: int) -> Problem:
        """Only products of the two sides' points count, so both are brought to one size."""
        weights = [each[rows] for each in self.weights]
        first, second = (
            (x[rows] * a).sum(1) + 1e-12 for x, a in zip(self._halves, weights, strict=True)
        )
        ratio = (second / first).pow(0.25)[:, None, None]
        sides = zip(self.points, weights, (BLUR * ratio, BLUR / ratio), strict=True)
        target, reference = (_as_given((x[rows] * k).to(dtype), a.to(dtype)) for x, a, k in sides)
        return Problem(target, reference, BLUR, tol, max_iter)

    def _shift(self, rows: Tensor) -> Tensor:
        """A problem's potential is for the scores ``<x, y>``, and so lacks this."""
        return self._halves[1][rows] * self.weights[1][rows].sign()

    def solve(
        self, rows: Tensor, start: Tensor | None, tol: float, max_iter: int
    ) -> tuple[Tensor, ...]:
        problem, shift = self._problem(rows, self.dtype, tol, max_iter), self._shift(rows)
        if start is not None:
            problem = replace(problem, warm=((start - shift) * BLUR**2).to(self.dtype))
        found = backends.solve(self.backend, problem)
        return found.potentials.double() / BLUR**2 + shift, found.error, found.iterations

    def settle(
        self, rows: Tensor, potential: Tensor, own: Tensor, settings: Settings
    ) -> tuple[Tensor, Tensor]:
        """By Newton steps, on both sides of any kink."""
        problem = self._problem(rows, torch.float64, settings.tol, settings.max_iter)
        first, short = settling.settle(problem, (potential - self._shift(rows)) * BLUR**2, 1, True)
        second, also = settling.settle(problem, first, -1, True)
        return (first + second) / (2 * BLUR**2) + self._shift(rows), short | also
