"""The semi-dual ascent with epsilon scaling. ``solvers/entropic/ascent.py`` derives the method."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import constants
from .gibbs import Problem, compute_marginal, make_gibbs_kernel
from .standardization import compute_compression_factors


class Solution(NamedTuple):
    """A dual point. Its potential over epsilon is ``potential + log_scaling``, each ``(m,)``."""

    potential: tl.tensor
    log_scaling: tl.tensor
    marginal: tl.tensor  # (m,)
    error: tl.tensor  # of the marginal, in L1
    iteration_count: tl.tensor


@triton.jit
def compute_tolerance(problem: Problem, tol: tl.tensor) -> tl.tensor:
    """Return the marginal error that bounds the map's error by ``MAP_ERROR_FACTOR * tol``."""
    weights, statistics = problem.reference_weights, problem.target.statistics
    negligible_weight = constants.NEGLIGIBLE_WEIGHT_FACTOR / problem.reference.measure.count
    min_weight = tl.maximum(tl.min(tl.where(weights > 0, weights, 1.0)), negligible_weight)
    diameter = statistics.max_radius / tl.sqrt(tl.maximum(statistics.variance, 1.0)) + 1
    tolerance = tl.sqrt(min_weight) * (2 * constants.MAP_ERROR_FACTOR) * tol / diameter
    if weights.dtype == tl.float32:
        floor = constants.TOLERANCE_FLOOR_FACTOR * constants.FLOAT32_EPSILON
    else:
        floor = constants.TOLERANCE_FLOOR_FACTOR * constants.FLOAT64_EPSILON
    return tl.minimum(tl.maximum(tolerance, floor), tol)


@triton.jit
def count_decay_stages(ratio: tl.tensor) -> tl.tensor:
    """Return how many stages reduce epsilon by ``ratio``."""
    stage_count = 0
    while (ratio > 1) & (ratio < float("inf")):
        ratio /= constants.EPSILON_DECAY_FACTOR
        stage_count += 1
    return stage_count


@triton.jit
def count_stages(problem: Problem, epsilon: tl.tensor) -> tl.tensor:
    """Return the number of stages before the one at ``epsilon``."""
    variances = problem.target.statistics.variance * problem.reference.statistics.variance
    dimension_factor = tl.minimum(
        1.0 * constants.LOW_DIMENSION_LIMIT / problem.target.measure.dim, 1.0
    )
    return count_decay_stages(
        variances * constants.INITIAL_EPSILON_FACTOR * dimension_factor / epsilon
    )


@triton.jit
def get_stage_factor(stage: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return ``EPSILON_DECAY_FACTOR ** stage``, exactly."""
    factor = tl.full((), 1.0, DTYPE)
    for _ in range(stage):
        factor *= constants.EPSILON_DECAY_FACTOR
    return factor


@triton.jit
def compute_initial_potential(problem: Problem, epsilon: tl.tensor) -> tl.tensor:
    """Return the identity map's potential ``(m,)`` over epsilon, made linear at large radii.

    A target on one point has scores of 0, so a constant potential solves it.
    """
    radii = problem.reference_radii
    radii *= compute_compression_factors(problem.reference.compression, radii)
    potential = tl.minimum(radii, constants.LINEAR_POTENTIAL_RADIUS) * radii / (-2 * epsilon)
    is_used = (problem.reference_weights > 0) & (problem.target.statistics.max_radius > 0)
    return tl.where(is_used, potential, 0.0)


@triton.jit
def compute_bfgs_direction(
    residual: tl.tensor,
    preconditioner: tl.tensor,
    last_step: tl.tensor,
    residual_change: tl.tensor,
    directional_derivative: tl.tensor,
) -> tl.tensor:
    """Return the BFGS step with a memory of one, or Sinkhorn's step if there is no curvature."""
    scaled_change = residual_change * preconditioner
    curvature = tl.sum(residual_change * last_step)
    squared_norm = tl.sum(scaled_change * residual_change)
    alpha = directional_derivative / curvature
    beta = 2 * alpha - tl.sum(scaled_change * residual) / squared_norm
    sinkhorn_step = residual * preconditioner
    step = (sinkhorn_step - alpha * scaled_change) * (curvature / squared_norm) + beta * last_step
    has_curvature = (curvature > constants.TINY) & (squared_norm > constants.TINY)
    return tl.where(has_curvature, step, sinkhorn_step)


@triton.jit
def maximize_dual(
    problem: Problem,
    epsilon: tl.tensor,
    potential: tl.tensor,
    tolerance: tl.tensor,
    max_iterations: tl.tensor,
    TILING: tl.constexpr,
) -> Solution:
    """Ascend from ``potential`` ``(m,)`` until the marginal error is at most ``tolerance``."""
    weights = problem.reference_weights
    zeros, zero = tl.zeros_like(weights), tl.zeros_like(epsilon)
    log_scaling, step, last_residual, marginal = zeros, zeros, zeros, zeros
    error, initial_derivative, trust_radius = zero, zero, zero + constants.INITIAL_TRUST_RADIUS
    chi_squared_tolerance = 5 * tolerance * (tolerance + constants.UNMATCHED_MASS_FACTOR)
    iteration_count = 0
    is_clipped = False
    is_active = True
    while is_active:
        kernel = make_gibbs_kernel(problem, epsilon, potential, log_scaling)
        marginal = compute_marginal(problem, kernel, TILING)
        residual = weights - marginal
        preconditioner = 2 / (weights + marginal + constants.TINY)
        error = tl.sum(tl.abs(residual))
        chi_squared = tl.sum(residual * preconditioner * residual)
        iteration_count += 1
        is_active = (error > tolerance) | (chi_squared > chi_squared_tolerance)
        is_active &= iteration_count < max_iterations
        if is_active:
            derivative = tl.sum(residual * step)
            decay = 1 + iteration_count / constants.BACKTRACK_DECAY_ITERATIONS
            if derivative * decay < -constants.OVERSHOOT_RATIO * initial_derivative:
                fraction = initial_derivative / (initial_derivative - derivative)
                log_scaling -= step
                step *= tl.minimum(tl.maximum(fraction, 0.1), 0.7)
                trust_radius = tl.maximum(trust_radius / 2, constants.INITIAL_TRUST_RADIUS)
                is_clipped = False
            else:
                if is_clipped & (derivative > initial_derivative / 2):
                    trust_radius *= 2
                change = last_residual - residual + constants.CURVATURE_DAMPING * weights * step
                step = compute_bfgs_direction(residual, preconditioner, step, change, derivative)
                length = tl.max(tl.abs(step))
                is_clipped = length > trust_radius
                step *= trust_radius / tl.maximum(length, trust_radius)
                last_residual = residual
            initial_derivative = tl.sum(last_residual * step)
            log_scaling += step
            is_absorbed = tl.abs(log_scaling) > constants.ABSORPTION_THRESHOLD
            potential = tl.where(is_absorbed, potential + log_scaling, potential)
            log_scaling = tl.where(is_absorbed, 0.0, log_scaling)
    return Solution(potential, log_scaling, marginal, error, iteration_count)


@triton.jit
def solve_with_epsilon_scaling(
    problem: Problem,
    epsilon: tl.tensor,
    potential: tl.tensor,
    stage_count: tl.tensor,
    tolerance: tl.tensor,
    max_iterations: tl.tensor,
    TILING: tl.constexpr,
) -> Solution:
    """Ascend through ``stage_count`` larger epsilons, then at ``epsilon``.

    ``potential`` ``(m,)`` is over ``epsilon``, as the result's is.
    """
    zeros = tl.zeros_like(potential)
    solution = Solution(potential, zeros, zeros, tl.zeros_like(epsilon), 0)
    stage_tolerance = constants.STAGE_TOLERANCE / tl.maximum(stage_count * stage_count, 1)
    stage = stage_count
    while stage >= 0:
        spent = solution.iteration_count
        stage = tl.where(spent < max_iterations - 1, stage, 0)
        factor = get_stage_factor(stage, epsilon.dtype)
        result = maximize_dual(
            problem,
            epsilon * factor,
            (solution.potential + solution.log_scaling) / factor,
            tl.where(stage > 0, tl.maximum(stage_tolerance, tolerance), tolerance),
            max_iterations - spent - (stage > 0).to(tl.int32),
            TILING,
        )
        solution = Solution(
            result.potential * factor,
            result.log_scaling * factor,
            result.marginal,
            result.error,
            spent + result.iteration_count,
        )
        stage -= 1
    return solution
