"""Damped Newton steps in float64. ``solvers/entropic/settling.py`` derives the method."""

import triton
import triton.language as tl

from .. import constants
from .ascent import count_decay_stages, get_stage_factor
from .gibbs import GibbsKernel, Problem, compute_plan_tile, make_gibbs_kernel
from .laplacian import (
    compute_edge_weights,
    make_weight_perturbation,
    solve_by_elimination,
    subtract_median,
)


@triton.jit
def find_max_step_multiple(
    problem: Problem, kernel: GibbsKernel, step: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return the multiple of ``step`` ``(m,)`` that is safe. Negligible entries may grow freely."""
    log_negligible = tl.log(constants.WEIGHT_PERTURBATION * problem.reference_weights)
    ratios = tl.zeros((TILING.size, TILING.rows), tl.float64)
    for start in range(0, problem.point_count, TILING.rows):
        tile = compute_plan_tile(problem, kernel, start + tl.arange(0, TILING.rows), TILING)
        growth = step[:, None] - tl.sum(tile.conditional * step[:, None], 0)[None, :]
        margin = log_negligible[:, None] - tl.log(tile.weights)[None, :] - tile.log_conditional
        exists = (tile.weights > 0)[None, :] & (problem.reference_weights > 0)[:, None]
        ratio = growth / tl.maximum(margin, constants.MAX_LOG_PLAN_GROWTH)
        ratios = tl.maximum(ratios, tl.where(exists, ratio, 0.0))
    return 1 / tl.maximum(tl.max(ratios), 1e-6)


@triton.jit
def refine_with_newton(
    problem: Problem,
    epsilon: tl.tensor,
    potential: tl.tensor,
    perturbation_sign: tl.tensor,
    resolves_weak_edges: tl.tensor,
    max_steps: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Improve ``potential`` ``(m,)``, which is over epsilon; also return whether it converged.

    A step of over ``PLATEAU_STEP_LENGTH`` means that only the ridge restrains some component. The
    next iteration then solves for a step that moves that component alone.
    """
    weights = problem.reference_weights
    zeros, zero = tl.zeros_like(weights), tl.zeros_like(epsilon)
    perturbation = make_weight_perturbation(weights) * constants.WEIGHT_PERTURBATION
    trust_radius, last_step, last_length = zero + constants.MAX_LOG_PLAN_GROWTH, zeros, zero
    step_count = 0
    is_on_plateau = False
    is_converged = False
    while (step_count < max_steps) & ~is_converged:
        kernel = make_gibbs_kernel(problem, epsilon, potential, zeros)
        edge_weights, marginal = compute_edge_weights(problem, kernel, TILING)
        total_degree = tl.sum(tl.sum(edge_weights, 1))
        residual = weights + perturbation_sign * perturbation - marginal
        errors = tl.abs(residual)
        damping = errors / trust_radius
        right_side = tl.where(
            is_on_plateau, constants.FLOAT64_RIDGE * weights * last_step, residual
        )
        step = tl.sum(solve_by_elimination(problem, edge_weights, damping, right_side[:, None]), 1)
        step = tl.where(weights > 0, step, 0.0)
        length = tl.max(tl.abs(step))
        multiple = find_max_step_multiple(problem, kernel, step, TILING)
        fraction = tl.minimum(multiple, 1.0)
        if is_on_plateau:
            step = tl.where(length * multiple > 4 * last_length, step * multiple, last_step)
            length, fraction = last_length, zero + 1
        is_on_plateau = ~is_on_plateau & (length > constants.PLATEAU_STEP_LENGTH) & (fraction == 1)
        last_step, last_length = step, length
        if ~is_on_plateau:
            potential = subtract_median(potential, weights)
            potential += subtract_median(step, weights) * fraction
            is_undamped = tl.max(damping - 0.1 * constants.WEIGHT_PERTURBATION * weights) <= 0
            is_converged = (length < constants.NEWTON_STEP_TOLERANCE) & is_undamped
            is_converged |= (
                ~resolves_weak_edges
                & (tl.sum(errors) < 1e-6 * total_degree + 10 * constants.WEIGHT_PERTURBATION)
                & (tl.max(errors - 1e-6 * weights) <= 0)
            )
            is_converged &= tl.sum(errors) < float("inf")
            trust_radius *= tl.where(length < 0.1, 1e4, 4 * fraction)
            trust_radius = tl.minimum(tl.maximum(trust_radius, constants.MAX_LOG_PLAN_GROWTH), 1e12)
            step_count = tl.where(tl.sum(errors) < float("inf"), step_count + 1, max_steps)
    return potential, is_converged


@triton.jit
def solve_with_newton(
    problem: Problem, epsilon: tl.tensor, max_steps: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return the potential ``(m,)`` over epsilon, by Newton steps with epsilon scaling.

    They cross the plateaus on which the ascent stalls.
    """
    max_score = problem.target.statistics.max_radius * problem.reference.statistics.max_radius
    stage = count_decay_stages(max_score / epsilon)
    stage_steps = max_steps // (stage + 2)
    potential = tl.zeros_like(problem.reference_weights)
    while stage >= 0:
        stage_epsilon = epsilon * get_stage_factor(stage, tl.float64)
        potential, _ = refine_with_newton(
            problem,
            stage_epsilon,
            potential * constants.EPSILON_DECAY_FACTOR,
            1.0,
            stage < 0,
            stage_steps,
            TILING,
        )
        stage -= 1
    return potential
