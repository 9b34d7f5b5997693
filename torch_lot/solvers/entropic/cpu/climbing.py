"""The compiled form of :func:`..ascent.climb`, which explains the method, on any terrain."""

from typing import Any

import numpy as np

from ....kernels.constants import (
    BACKTRACK_DECAY_ITERATIONS,
    INITIAL_TRUST_RADIUS,
    OVERSHOOT_RATIO,
    TINY,
    UNMATCHED_MASS_FACTOR,
)
from ...jit.steps import step


@step
def bend(curvature: float, norm: float, mixed: float, slope: float, plain: float) -> Any:
    """The gain, alpha and beta of the BFGS step; without curvature, those of the ``plain`` one."""
    if not (curvature > TINY and norm > TINY):
        return plain, 0.0, 0.0
    alpha = np.float64(slope / curvature)
    return np.float64(curvature / norm), alpha, 2 * alpha - mixed / norm


@step
def climb(
    terrain: Any, measure: Any, turn: Any, move: Any, drift: float, goal: float, budget: int
) -> tuple[float, int]:
    """Run to a goal; return the error and the iterations.

    Args:
        terrain: The first argument of the three steps.
        measure: Takes the drift and the count. It stores the residual at the trial point, and
            returns its L1 and chi-squared norms and the slope there.
        turn: Takes that slope, and whether it is the first. It accepts the trial point, stores the
            next step, and returns that step's slope and length.
        move: Takes ``shrink`` and ``back``. It goes so many steps back, scales the step and takes
            it, and returns the drift.
        drift: What the first measure is given.
        goal: For the error.
        budget: Of iterations.
    """
    rise, radius, capped, count = 0.0, INITIAL_TRUST_RADIUS, False, 0
    while True:
        error, chi_squared, slope = measure(terrain, drift, count)
        count += 1
        if count >= budget or not (
            error > goal or chi_squared > goal * (goal + UNMATCHED_MASS_FACTOR) * 5
        ):
            return error, count
        if count > 1 and slope * (1 + count / BACKTRACK_DECAY_ITERATIONS) < -OVERSHOOT_RATIO * rise:
            shrink, back = min(max(rise / (rise - slope), 0.1), 0.7), 1.0
            radius, capped = max(radius / 2, INITIAL_TRUST_RADIUS), False
        else:
            if capped and slope > rise / 2:
                radius *= 2
            rise, length = turn(terrain, slope, count == 1)
            capped = length > radius
            shrink, back = (radius / length if capped else 1.0), 0.0
        rise *= shrink
        drift = move(terrain, shrink, back)
