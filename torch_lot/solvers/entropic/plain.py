"""Plain torch, for a GPU, where each call costs more than its arithmetic.

A small reference gets Newton steps, of which a batch needs few, and which wait for nothing. The
rows that they do not finish go to the ascent, as large problems do.
"""

import torch
from torch import Tensor

from ...kernels.constants import CURVATURE_DAMPING, EPSILON_DECAY_FACTOR, TINY
from .ascent import ascend, falls_short, maps_from
from .problem import Problem, Solution, piecewise
from .tiles import PAIRED_FLOOR, Tiles, split, tile_entries

WIDEST = 128  # reference points; the cost of a step grows with their square
RADIUS = 5.0  # the longest step, in units of epsilon; at twice this, steps begin to cycle
EARLY = 2  # steps at each stage of the annealing
ROUNDS = 7, 4, 10  # steps after it. The host looks at the errors after each round.


class _Newton:
    """Steps on a dense plan. Vectors over the reference are columns ``(b, m, 1)``."""

    def __init__(self, problem: Problem) -> None:
        target, reference = problem.target, problem.reference
        self.scores, self.masses = reference.points.mT @ target.points, target.weights[:, None]
        self.weights = reference.weights[..., None]
        self.logs, self.ridge = self.weights.log(), self.weights * CURVATURE_DAMPING + TINY
        self.potential = problem.start().expand(len(self.scores), -1)[..., None]

    def measure(self, epsilon: float) -> None:
        """Find the plan, and its residual."""
        logits = self.logs.add(self.potential, alpha=1 / epsilon)
        shares = logits.add(self.scores, alpha=1 / epsilon).softmax(1)
        self.shares = torch.threshold_(shares, PAIRED_FLOOR[shares.dtype], 0)
        self.plan = self.shares * self.masses
        self.residual = self.weights - self.plan.sum(2, keepdim=True)

    def step(self, epsilon: float, moving: Tensor) -> None:
        """In the marked rows ``(b, 1, 1)``. Damping by the residual holds it within the radius."""
        matrix = (self.plan @ self.shares.mT).neg_()
        diagonal = matrix.diagonal(dim1=1, dim2=2).zero_()[..., None]
        damping = self.ridge.add(self.residual.abs(), alpha=1 / RADIUS)
        diagonal.copy_(damping.sub_(matrix.sum(2, keepdim=True)))
        factor = torch.linalg.cholesky_ex(matrix).L
        half = torch.linalg.solve_triangular(factor, self.residual, upper=False)
        step = torch.linalg.solve_triangular(factor.mT, half, upper=True).nan_to_num_(0, 0, 0)
        self.potential = self.potential.addcmul(step, moving, value=epsilon)

    def unfinished(self, goal: Tensor) -> tuple[Tensor, Tensor]:
        """The errors ``(b, 1)``, and the rows that are short of their goal."""
        residual = self.residual[..., 0]
        return falls_short(residual, 2 / (2 * self.weights[..., 0] - residual + TINY), goal)


def _by_newton(problem: Problem) -> Solution:
    (stages, goal), state, epsilon = problem.schedule(), _Newton(problem), problem.epsilon
    stages += problem.anneals  # one more costs less than the steps that it saves
    goal, spent = goal[:, None], (EARLY * stages + 1).long()
    for stage in range(int(stages.max()) if problem.anneals else 0, 0, -1):
        joined = (stages >= stage)[:, None, None]  # the others wait, unaffected by their mates
        for _ in range(EARLY):
            state.measure(epsilon * EPSILON_DECAY_FACTOR**stage)
            state.step(epsilon * EPSILON_DECAY_FACTOR**stage, joined)
    state.measure(epsilon)
    error, short = state.unfinished(goal)
    for count in ROUNDS:
        for _ in range(count):
            spent += short[:, 0]
            state.step(epsilon, short[..., None])
            state.measure(epsilon)
            error, short = state.unfinished(goal)
        if done := not short.any():
            break
    moments = torch.nn.functional.pad(problem.target.points, (0, 0, 1, 0), value=1)
    found = Solution(
        maps_from(moments @ state.plan.mT), state.potential[..., 0], error[:, 0], spent
    )
    if not done:
        rows = short.nonzero()[:, 0]
        for field, values in zip(found, _by_ascent(problem.rows(rows)), strict=True):
            field[rows] = values
    return found


def _by_ascent(problem: Problem) -> Solution:
    return ascend(problem, Tiles(problem.target))


def solve_chunk(problem: Problem) -> Solution:
    """Solve one part of a split problem, whose targets' weightless points have been dropped."""
    (_, count, size, _), device = problem.shape, problem.target.points.device
    small = size <= WIDEST and count * size <= tile_entries(device)
    by_newton = small and device.type != "cpu" and problem.max_iter > 100
    return _by_newton(problem) if by_newton else _by_ascent(problem)


def solve(problem: Problem) -> Solution:
    """Solve on any device."""
    return piecewise(solve_chunk, split(problem.weighty()))
