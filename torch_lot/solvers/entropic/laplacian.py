"""The linear system behind every derivative: how the reference's marginal follows its potential.

With the shares ``p`` of :class:`~.tiles.Tiles`, reference points ``j`` and ``k`` have a link of
strength ``W_jk = sum_i a_i p_ij p_ik``: the mass that could go to either. The marginal's derivative
by the logits is the Laplacian of that graph.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.constants import FLOAT32_RIDGE, FLOAT64_RIDGE
from ...measures.numerics import or_one
from .tiles import Tiles

# Reference points; beyond them the matrix is never formed. Float64 is the last resort, so it waits.
LARGEST_FACTORED = {torch.float32: 2048, torch.float64: 4096}
LARGEST_LINKED = 1024  # the same for the compiled form; for more, LAPACK factors faster
# Times the weights, this fills the null space, and the near ones where links are below rounding.
RIDGE = {torch.float32: FLOAT32_RIDGE, torch.float64: FLOAT64_RIDGE}
PATIENCE = 4  # times the reference's size: the most steps of conjugate gradients

Solver = Callable[[Tensor], tuple[Tensor, Tensor]]


class Laplacian:
    """Summed a tile at a time, so that a caller can share the pass over the tiles.

    Attributes:
        marginal: ``(b, m)``, the mass that each reference point gets.
    """

    def __init__(self, tiles: Tiles, weights: Tensor) -> None:
        self.tiles, self.weights = tiles, weights
        rows, size, _ = tiles.logits.shape
        self.factored = size <= LARGEST_FACTORED[weights.dtype]
        self.marginal = weights.new_zeros(rows, size)
        self._links = weights.new_zeros(rows, size, size if self.factored else 1)

    @classmethod
    def of(cls, tiles: Tiles, weights: Tensor) -> "Laplacian":
        """Sum all the tiles, for a reference with these weights."""
        laplacian = cls(tiles, weights)
        for part, shares in tiles:
            laplacian.add(part, shares)
        return laplacian

    def add(self, part: slice, shares: Tensor) -> None:
        """Take in one tile."""
        flows = shares * self.tiles.target.weights[:, None, part]
        self.marginal += flows.sum(2)
        if self.factored:
            self._links.baddbmm_(flows, shares.mT).diagonal(dim1=1, dim2=2).zero_()
        else:
            self._links += flows.addcmul_(flows, shares, value=-1).sum(2, keepdim=True)

    def degrees(self) -> Tensor:
        """``(b, m)``, the sum of each point's links."""
        return self._links.sum(2)

    def solver(self, damping: Tensor | float = 0) -> Solver:
        """A function that solves ``(L + damping) x = goals`` for goals ``(b, m, k)``.

        It returns solutions whose weighted mean is zero, and which rows ``(b,)`` it failed on.
        """
        extra = or_one(self.weights * RIDGE[self.weights.dtype] + damping).expand_as(self.marginal)
        solve = self._by_cholesky(extra) if self.factored else self._by_iteration(extra)

        def centred(goals: Tensor) -> tuple[Tensor, Tensor]:
            found, failed = solve(goals)
            return found - self.weights[:, None] @ found, failed

        return centred

    def _by_cholesky(self, extra: Tensor) -> Solver:
        """The diagonal is summed from the links, so nothing cancels."""
        matrix = self._links.double()
        matrix = (matrix + matrix.mT).mul_(-0.5)
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        diagonal += extra - matrix.sum(2)
        factor, failed = torch.linalg.cholesky_ex(matrix.mT)
        if failed.any():  # rounding outweighed the ridge
            diagonal *= 1 + 1e-13 * failed.bool().double()[:, None]
            factor, failed = torch.linalg.cholesky_ex(matrix.mT)

        def solve(goals: Tensor) -> tuple[Tensor, Tensor]:
            half = torch.linalg.solve_triangular(factor, goals.double(), upper=False)
            found = torch.linalg.solve_triangular(factor.mT, half, upper=True)
            return found.to(goals.dtype).masked_fill(failed.bool()[:, None, None], 0), failed.bool()

        return solve

    def _by_iteration(self, extra: Tensor) -> Solver:
        """Conjugate gradients, in memory linear in the reference."""

        diagonal, weights = (extra + self.marginal)[:, None], self.weights[:, None]

        def apply(values: Tensor) -> Tensor:
            image = diagonal * values
            for part, shares in self.tiles:
                means = (values @ shares).mul_(self.tiles.target.weights[:, None, part])
                image.baddbmm_(means, shares.mT, alpha=-1)
            return image

        def solve(goals: Tensor) -> tuple[Tensor, Tensor]:
            rows = goals.mT - weights * goals.sum(1)[..., None]
            share = 1e-8 if rows.dtype == torch.float32 else 1e-18
            found, failed = conjugate_gradients(
                apply, lambda x: x / diagonal, rows.contiguous(), share, PATIENCE * rows.shape[2]
            )
            return found.mT, failed

        return solve


def conjugate_gradients(
    apply: Callable[[Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor],
    goals: Tensor,
    share: float,
    steps: int,
) -> tuple[Tensor, Tensor]:
    """Solve ``apply(x) = goals`` for each row of ``(b, k, m)``, to a share of the squared norm."""
    solution, residual, direction = torch.zeros_like(goals), goals, precondition(goals)
    norm = (residual * direction).sum(2, keepdim=True)
    enough = norm * share
    enough[:, 1:] = norm[:, 1:] * 1e-4  # the goals after the first only gauge an error
    for _ in range(steps):
        if not (active := norm > enough).any():
            break
        image = apply(direction)
        length = torch.where(active, norm / (direction * image).sum(2, keepdim=True), 0)
        solution, residual = solution + length * direction, residual - length * image
        smooth = precondition(residual)
        norm, last = (residual * smooth).sum(2, keepdim=True), norm
        direction = smooth + norm / or_one(last) * direction
    failed = ~(norm <= enough).flatten(1).all(1)
    return solution.nan_to_num(0, 0, 0), failed
