"""Newton steps in float64, which take a solution to the precision that derivatives need."""

import torch
from torch import Tensor

from ...kernels.constants import INITIAL_TRUST_RADIUS
from ..entropic.ascent import climb
from ..entropic.laplacian import Laplacian, Solver
from .ascent import Tilted
from .kernels import Dense
from .problem import Loose

POLISH = 1e-3  # of tol
STILL = 0.01  # in units of epsilon: how far a group's potential may be off, across weak links
FINEST = 1e-12
MOST_STEPS = 500


class Settled(Tilted):
    """A terrain whose kernel always holds the plan's own shares.

    Attributes:
        short: ``(b,)``, the rows that did not settle.
    """

    damping = 0.0
    kernel: Dense

    def __init__(self, problem: Loose, potential: Tensor) -> None:
        heat = torch.full_like(potential[:, :1], problem.epsilon)
        self.slack = problem.epsilon / problem.rho
        super().__init__(problem, Dense(problem), potential, heat)
        goal = max(min(POLISH * problem.tol, STILL * self.slack / problem.shape[2]), FINEST)
        goals = torch.full_like(heat, goal).masked_fill_(problem.unsolvable[:, None], torch.inf)
        _, self.error, _ = climb(self, goals, torch.full_like(heat, MOST_STEPS, dtype=torch.int64))
        self.short = (self.error > goals.clamp_min(POLISH * problem.tol))[:, 0]

    def marginal(self, shift: Tensor) -> Tensor:
        self.received = super().marginal(shift)
        self.kernel.target = self.problem.target._replace(weights=self.flows)
        return self.received

    def solver(self, damping: Tensor | float = 0) -> Solver:
        """Inverts the marginal's derivative, over the firmness, up to a constant."""
        ground = self.slack * (self.received + (1 + self.slack) * self.weights)
        return Laplacian.of(self.kernel, self.weights).solver(ground + damping)

    def steps(self, residual: Tensor, change: Tensor, metric: Tensor) -> tuple[Tensor, Tensor]:
        solve = self.solver(
            residual.abs() / (INITIAL_TRUST_RADIUS * self.firmness**2)
        )  # no step is far too long
        found = solve(torch.stack([residual, change], 2))[0] / self.firmness[..., None]
        return found[..., 0], found[..., 1]

    def rebased(self, shift: Tensor) -> Tensor:
        self.potential = self.potential + shift * self.heat
        self._build()
        return torch.zeros_like(shift)
