"""Write the gradients with respect to the user's tensors, from a solved adjoint.

A measure's scale acts on the plan as epsilon does. Its center acts through the scale, and directly
only if some points are compressed. The map is ``scale * T(points / scale)``, so the target's scale
cancels in the gradient with respect to its own points.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .adjoint import Adjoint, AdjointTile, GradOutput, compute_adjoint_tile
from .arguments import BatchArguments, Gradients, Shape
from .gibbs import GibbsKernel, Problem
from .measures import (
    Measure,
    divide_or_zero,
    get_matrix,
    get_target,
    load_points,
    locate_points,
    multiply_for_output,
)
from .standardization import (
    add_to_chunk,
    compute_compression_factors,
    compute_standardized_radii,
    find_inliers,
    get_chunk,
    load_inlier_weights,
    load_standardized_points,
)


class BackwardState(NamedTuple):
    """All that the gradients of one solve are computed from. The problem covers every point."""

    problem: Problem
    epsilon: tl.tensor
    grad_output: GradOutput
    adjoint: Adjoint
    other_adjoint: Any  # that on the other side of a non-differentiable point, or absent
    grad_log_epsilon: tl.tensor
    mean_point_value: tl.tensor


class GradientMatrices(NamedTuple):
    """The destinations of one solve's gradients. The weights' is a matrix of one column."""

    points: Measure
    weights: Measure
    reference_points: Measure


@triton.jit
def get_gradient_matrices(
    batch: BatchArguments,
    gradients: Gradients,
    grad_shape: Shape,
    row: tl.tensor,
    reference_index: tl.tensor,
) -> GradientMatrices:
    """Locate the gradients of one solve. ``grad_shape`` has the strides of the points' gradient."""
    layout = BatchArguments(
        gradients.points + reference_index * grad_shape.dim,
        batch.weights,
        batch.offsets,
        None,
        None,
        batch.reference_count,
        None,
        None,
    )
    points = get_target(layout, grad_shape, row)
    first_weight = gradients.weights + (points.start * batch.reference_count + reference_index)
    weights = Measure(first_weight, (), points.count, 1, batch.reference_count, 1, points.start)
    index = row * batch.reference_count + reference_index
    reference_points = get_matrix(gradients.reference_points, grad_shape, index)
    return GradientMatrices(points, weights, reference_points)


@triton.jit
def compute_mean_adjoint_tile(
    state: BackwardState, rows: tl.tensor, TILING: tl.constexpr
) -> AdjointTile:
    """Compute the adjoint for ``rows``, averaged over both sides of a non-differentiable point."""
    problem, first, other = state.problem, state.adjoint, state.other_adjoint
    if len(other) == 0:
        tile = compute_adjoint_tile(problem, state.grad_output, first, rows, TILING)
    else:
        zeros = tl.zeros((TILING.size, rows.shape[0]), tl.float64)
        plan, point_values, grad_logits = zeros, tl.zeros(rows.shape, tl.float64), zeros
        side = 0
        while side < 2:  # not unrolled, which would double the compile time
            logits = tl.where(side == 0, first.kernel.logits, other.kernel.logits)
            adjoint = Adjoint(
                GibbsKernel(first.kernel.score_factor, logits, first.kernel.scaling),
                tl.where(side == 0, first.coarse, other.coarse),
                tl.where(side == 0, first.fine, other.fine),
            )
            part = compute_adjoint_tile(problem, state.grad_output, adjoint, rows, TILING)
            plan += part.plan * 0.5
            point_values += part.point_values * 0.5
            grad_logits += part.grad_logits * 0.5
            side += 1
        tile = AdjointTile(plan, zeros, point_values, grad_logits)
    return tile


@triton.jit
def load_score_derivatives(
    state: BackwardState, chunk: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Load one chunk ``(m, columns)`` of the logits' derivatives with respect to a target point."""
    reference, indices = state.problem.reference, tl.arange(0, TILING.size)
    factors = (
        compute_compression_factors(reference.compression, state.problem.reference_radii)
        / state.epsilon
    )
    return load_standardized_points(reference, indices, chunk, TILING) * factors[:, None]


@triton.jit
def compute_center_gradient(
    state: BackwardState, derivatives: tl.tensor, chunk: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return one chunk ``(columns,)`` of the gradient with respect to the target's center."""
    target = state.problem.target
    totals = tl.zeros((TILING.rows, TILING.columns), state.epsilon.dtype)
    for start in range(0, target.measure.count, TILING.rows):
        rows = start + tl.arange(0, TILING.rows)
        radii = compute_standardized_radii(target, rows, TILING)
        factors = divide_or_zero(load_inlier_weights(target, rows, TILING), radii)
        points = load_standardized_points(target, rows, chunk, TILING)
        totals -= points * (factors * state.grad_log_epsilon)[:, None]
        if len(target.compression) > 0:  # noqa: SIM102 (evaluated at compile time)
            if target.compression.is_active:
                grad_logits = tl.trans(compute_mean_adjoint_tile(state, rows, TILING).grad_logits)
                grad_logits *= 1 - compute_compression_factors(target.compression, radii)[:, None]
                totals = multiply_for_output(grad_logits, derivatives, totals)
    return tl.sum(totals, 0)


@triton.jit
def unstandardize_reference_gradient(
    state: BackwardState, gradient: tl.tensor, chunk: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Turn a gradient ``(m, columns)`` at the compressed points into one at the given points."""
    reference, indices = state.problem.reference, tl.arange(0, TILING.size)
    weights, radii = load_inlier_weights(reference, indices, TILING), state.problem.reference_radii
    factors = compute_compression_factors(reference.compression, radii)[:, None]
    radial = load_standardized_points(reference, indices, chunk, TILING)
    radial *= (divide_or_zero(weights, radii) * state.grad_log_epsilon)[:, None]
    center_gradient = tl.sum(gradient * (1 - factors) - radial, 0)
    gradient = gradient * factors + radial + weights[:, None] * center_gradient[None, :]
    # Points that all coincide have an unbounded gradient, so they are given a scale of 1.
    scale = tl.where(reference.statistics.max_radius > 0, reference.statistics.scale, 1.0)
    return gradient * (state.problem.target.statistics.scale / scale)


@triton.jit
def store_gradients(
    state: BackwardState,
    gradients: Gradients,
    matrices: GradientMatrices,
    first_chunk: tl.tensor,
    chunk_step: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store some chunks of the points' gradients. The weights' gradient needs every chunk.

    Returns the squared norms, over those chunks, of the maps' gradient and of the standardized
    reference's gradient.
    """
    target, indices = state.problem.target, tl.arange(0, TILING.size)
    DTYPE: tl.constexpr = state.epsilon.dtype
    map_squares = tl.zeros((TILING.size,), DTYPE)
    reference_squares = tl.zeros((TILING.size,), DTYPE)
    whole_center_gradient = tl.zeros((TILING.chunk_count, TILING.columns), DTYPE)
    needs_tiles = gradients.needs_points | gradients.needs_reference_points
    for chunk in range(first_chunk, tl.cdiv(target.measure.dim, TILING.columns), chunk_step):
        columns = chunk * TILING.columns + tl.arange(0, TILING.columns)
        grad_maps = load_points(state.grad_output.matrix, indices[:, None], columns[None, :], DTYPE)
        grad_maps *= state.grad_output.factors[:, None]
        unweighted = grad_maps * state.problem.reference_weights[:, None]
        map_squares += tl.sum(unweighted * unweighted, 1)
        derivatives = load_score_derivatives(state, chunk, TILING)
        center_gradient = compute_center_gradient(state, derivatives, chunk, TILING)
        whole_center_gradient = add_to_chunk(whole_center_gradient, chunk, center_gradient)

        grad_reference = tl.zeros((TILING.columns, TILING.size), DTYPE)
        for start in range(0, tl.where(needs_tiles, target.measure.count, 0), TILING.rows):
            rows = start + tl.arange(0, TILING.rows)
            tile = compute_mean_adjoint_tile(state, rows, TILING)
            radii = compute_standardized_radii(target, rows, TILING)
            factors = compute_compression_factors(target.compression, radii)
            grad_logits = tl.trans(tile.grad_logits) * factors[:, None]
            points = load_standardized_points(target, rows, chunk, TILING)
            grad_reference = multiply_for_output(tl.trans(points), grad_logits, grad_reference)

            weights = load_inlier_weights(target, rows, TILING)
            radial_factors = divide_or_zero(weights, radii) * state.grad_log_epsilon
            grad_points = points * radial_factors[:, None]
            grad_points += weights[:, None] * center_gradient[None, :]
            grad_points = multiply_for_output(tl.trans(tile.plan), grad_maps, grad_points)
            grad_points = multiply_for_output(grad_logits, derivatives, grad_points)
            pointers, mask = locate_points(matrices.points, rows[:, None], columns[None, :])
            tl.store(pointers, grad_points, mask & gradients.needs_points)

        gradient = tl.trans(grad_reference) * (1 / state.epsilon)
        reference_squares += tl.sum(gradient * gradient, 1)
        gradient = unstandardize_reference_gradient(state, gradient, chunk, TILING)
        pointers, mask = locate_points(
            matrices.reference_points, indices[:, None], columns[None, :]
        )
        tl.store(pointers, gradient, mask & gradients.needs_reference_points)
    if gradients.needs_weights:
        store_weight_gradients(state, whole_center_gradient, matrices.weights, TILING)
    return tl.sum(map_squares), tl.sum(reference_squares)


@triton.jit
def store_weight_gradients(
    state: BackwardState, center_gradient: tl.tensor, matrix: Measure, TILING: tl.constexpr
) -> None:
    """Store the gradient with respect to every weight, including those that are 0."""
    target = state.problem.target
    for start in range(0, target.measure.count, TILING.rows):
        rows = start + tl.arange(0, TILING.rows)
        unit_terms = (compute_standardized_radii(target, rows, TILING) - 1) * state.grad_log_epsilon
        for chunk in range(tl.cdiv(target.measure.dim, TILING.columns)):
            points = load_standardized_points(target, rows, chunk, TILING)
            values = get_chunk(center_gradient, chunk, target.measure.dim, TILING)
            unit_terms += tl.sum(points * values[None, :], 1)
        unit_terms *= find_inliers(target.measure, target.inliers, rows, TILING)
        point_values = compute_mean_adjoint_tile(state, rows, TILING).point_values
        gradient = (point_values - state.mean_point_value) / target.mass
        gradient += unit_terms / target.inlier_mass
        pointers, mask = locate_points(matrix, rows, 0)
        tl.store(pointers, gradient * target.statistics.scale, mask)
