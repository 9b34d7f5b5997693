"""The values in plain torch, for autograd to differentiate. See :mod:`..entropic.replay`."""

from functools import partial

import torch
from torch import Tensor

from ...kernels.interface import Inputs
from ...measures.numerics import normalise, or_one
from ..method import Replay
from .features import unit_of
from .kernels import costs
from .problem import Loose, Tilt, plan_mass
from .settling import Settled


def replay(problem: Loose, potentials: Tensor, order: int) -> Replay:
    """See :meth:`torch_lot.solvers.method.Method.replay`."""
    terrain = Settled(problem, potentials)
    return Replay(partial(_values, terrain, order), terrain.short & ~problem.unsolvable)


def _values(terrain: Settled, order: int, inputs: Inputs[Tensor]) -> Tensor:
    problem, solve = terrain.problem, terrain.solver()
    target, reference, rho = problem.target, problem.reference, problem.rho
    near = ~problem.far
    a = normalise(inputs.weights)[0].where(near, target.weights)
    b = normalise(inputs.reference_weights)[0]
    unit = unit_of(inputs.reference_points, b, reference.outliers)[:, None, None]
    x = (inputs.points.mT - reference.centre).where(near[:, None], 0) / unit
    y = (inputs.reference_points.mT - reference.centre).where(b[:, None] > 0, 0) / unit
    epsilon, lengths = inputs.blur.square()[:, None], costs(y, x)

    def plan(potential: Tensor) -> tuple[Tensor, Tilt, Tilt]:
        scores = (potential[..., None] - lengths) / epsilon[..., None] + b.log()[..., None]
        tilt = Tilt.of(a, scores.logsumexp(1) * (epsilon / (rho + epsilon)))
        return scores.softmax(1) * (a * tilt.ratios)[:, None], tilt, Tilt.of(b, potential / -rho)

    potential = terrain.potential
    flows, tilt, wanted = plan(potential)
    left = (b * wanted.ratios - flows.sum(2)).detach()
    for _ in range(order):
        residual = b * wanted.ratios - flows.sum(2) - left
        potential = potential + solve(residual[..., None])[0][..., 0] * (
            terrain.heat / terrain.firmness
        )
        flows, tilt, wanted = plan(potential)
    moves = (flows @ x.mT - flows.sum(2, keepdim=True) * y.mT) / or_one(b)[..., None]
    values = torch.cat([moves, problem.kappa * wanted.ratios[..., None]], 2)
    mass = plan_mass(tilt, wanted, epsilon, rho) * target.usable[:, None]
    return values * (mass * b.sign())[..., None] * unit
