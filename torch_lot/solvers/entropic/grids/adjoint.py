"""The backward pass between two grids: :mod:`..adjoint`'s sums, as means under the plan.

With ``G_j`` the slope over the point's mass, and ``E_i`` and ``E_j`` the means over a target's and
a reference's point's arcs, ``z_i = E_i[<G, x_i - T> - l]``. The multipliers ``l`` are those that
make ``l_j + E_j[z]`` zero. The gradients by points are then covariances.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....kernels.constants import TINY
from ....kernels.interface import Inputs
from ....measures.numerics import or_one
from ..laplacian import conjugate_gradients
from .kernel import Coupling
from .levels import Levels

SHARES = {torch.float32: 1e-8, torch.float64: 1e-12}  # of the system's squared norm that is left
RIDGE = 1e-10  # times the masses: where the plan falls apart, it keeps the multipliers bounded
MOST_STEPS = 3000


class Fields(NamedTuple):
    """The fields of an :class:`~..adjoint.Adjoint`, on the lattices. Unwanted ones are None."""

    carried: Tensor | None
    points: Tensor | None
    weights: Tensor
    reference_points: Tensor
    reference_weights: Tensor
    warmth: Tensor
    failed: bool


def _multipliers(coupling: Coupling, mass: Tensor, goal: Tensor) -> tuple[Tensor, bool]:
    """Solve ``mass * (l - E_j[E_i[l]]) = goal``."""
    shape, levels = mass.shape, Levels(coupling.reference.lattice, coupling.blur, mass.device)

    def apply(flat: Tensor) -> Tensor:
        values = flat.view(1, *shape)
        spread = coupling.at_reference(coupling.at_targets(values))
        return (mass * ((1 + RIDGE) * values - spread)).view_as(flat)

    def precondition(flat: Tensor) -> Tensor:
        values = flat.view(1, *shape)
        return (values / (mass + TINY) + levels.steps(values, mass)).view_as(flat)

    goals = (goal - mass * goal.sum()).view(1, 1, -1)
    found, failed = conjugate_gradients(
        apply, precondition, goals, SHARES[coupling.dtype], MOST_STEPS
    )
    return found.view(shape) - (found.view(shape) * mass).sum(), bool(failed)


def _covariances(
    mean: Callable[[Tensor], Tensor], values: Tensor, places: Tensor, centres: Tensor
) -> Tensor:
    """Between values ``(*shape,)`` and each coordinate of places, whose means are the centres."""
    means = mean(torch.cat([values[None], values * places]))
    return means[1:] - means[0] * centres


def pull_back(coupling: Coupling, potential: Tensor, slope: Tensor, wanted: Inputs[bool]) -> Fields:
    """Carry a gradient ``(d, *shape)`` at the maps back. The coupling is fixed at the potential."""
    # Light points have steep slopes, and covariances are differences, so those take every digit.
    precise = coupling
    if coupling.dtype != torch.float64:
        precise = Coupling(coupling.target, coupling.reference, coupling.blur, torch.float64)
        precise.fix(potential)
    x, y = (side.lattice.points(slope.device) for side in (precise.target, precise.reference))
    mass, maps, epsilon = precise.marginal(), precise.at_reference(x), precise.blur**2
    # A faint point that is still starved must not get an endless slope.
    slopes = slope * (mass.sign() / or_one(mass.maximum(precise.reference.weights / 2)))
    offsets = (slopes * maps).sum(0)
    means = precise.at_targets(torch.cat([slopes, offsets[None]]))
    values = (x * means[:-1]).sum(0) - means[-1]
    multipliers, failed = _multipliers(
        coupling, mass, -mass * precise.at_reference(values[None])[0]
    )
    values -= precise.at_targets(multipliers[None])[0]

    by_reference = -_covariances(precise.at_reference, values, x, maps)
    for own, coordinate in zip(slopes, x, strict=True):
        by_reference += own * _covariances(precise.at_reference, coordinate, x, maps)
    by_reference *= mass / epsilon
    carried = points = None
    if wanted.points:
        weights, centres = precise.target.weights, precise.at_targets(y)
        points = -_covariances(precise.at_targets, offsets + multipliers, y, centres)
        for own, coordinate in zip(slopes, x, strict=True):
            points += coordinate * _covariances(precise.at_targets, own, y, centres)
        carried, points = weights * means[:-1], points * (weights / epsilon)
    # What the multipliers leave unbalanced must meet the shares' logs, not the far larger scores.
    unbalanced = -mass * (multipliers + precise.at_reference(values[None])[0])
    levels = ((maps - y / 2) * y).sum(0) / epsilon + potential + or_one(mass).log()
    warmth = -(by_reference * y).sum() - (unbalanced * levels).sum()
    return Fields(carried, points, values, by_reference, multipliers, warmth, failed)
