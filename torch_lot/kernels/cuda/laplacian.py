"""The Hessian of the semi-dual, held in registers, and solvers for it.

It is the Laplacian of the graph whose edge ``(j, k)`` has the weight ``sum_i a_i p_ij p_ik``.
"""

import triton
import triton.language as tl

from .. import constants
from .gibbs import GibbsKernel, Problem, compute_plan_tile
from .measures import divide_or_zero, multiply_matrices

CG_TOLERANCE = tl.constexpr(1e-6)  # relative; the residual is then as small as elimination's


@triton.jit
def compute_edge_weights(
    problem: Problem, kernel: GibbsKernel, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the edge weights ``(m, m)``, whose diagonal is 0, and the marginal ``(m,)``."""
    edge_weights = tl.zeros((TILING.size, TILING.size), kernel.logits.dtype)
    totals = tl.zeros((TILING.size, TILING.rows), kernel.logits.dtype)
    for start in range(0, problem.point_count, TILING.rows):
        tile = compute_plan_tile(problem, kernel, start + tl.arange(0, TILING.rows), TILING)
        plan = tile.conditional * tile.weights[None, :]
        edge_weights = multiply_matrices(plan, tl.trans(tile.conditional), edge_weights)
        totals += plan
    indices = tl.arange(0, TILING.size)
    return tl.where(indices[None, :] == indices[:, None], 0.0, edge_weights), tl.sum(totals, 1)


@triton.jit
def make_weight_perturbation(weights: tl.tensor) -> tl.tensor:
    """Return a fixed zero-sum change ``(m,)`` of the weights' size, in which no subset cancels."""
    indices = (tl.arange(0, weights.shape[0]) + 1).to(tl.float64)
    phases = indices * indices * 0.7071067811865476
    irregular = 2 * (phases - tl.floor(phases)) - 1
    change = (irregular + tl.where(irregular > 0, 1.0, -1.0)).to(weights.dtype) * weights
    return change - weights * tl.sum(change)


@triton.jit
def subtract_median(values: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Subtract the median over points with weight, so an outlier costs the rest no precision."""
    has_weight = weights > 0
    is_lower = has_weight[None, :] & (values[None, :] < values[:, None])
    in_lower_half = 2 * tl.sum(is_lower.to(tl.int32), 1) < tl.sum(has_weight.to(tl.int32))
    return values - tl.max(tl.where(has_weight & in_lower_half, values, float("-inf")))


@triton.jit
def solve_by_elimination(
    problem: Problem, edge_weights: tl.tensor, damping: tl.tensor, right_sides: tl.tensor
) -> tl.tensor:
    """Solve ``(L + ridge + damping) x = right_sides`` ``(m, k)`` for x of weighted mean 0.

    This is Gauss-Jordan elimination. Eliminating a point leaves another Laplacian, and each pivot
    is summed from its edges. Nothing is subtracted, so float32 resolves the weakest edge.
    """
    weights = problem.reference_weights
    if weights.dtype == tl.float32:
        diagonal = constants.FLOAT32_RIDGE * weights + damping
    else:
        diagonal = constants.FLOAT64_RIDGE * weights + damping
    diagonal = tl.where(diagonal > 0, diagonal, 1.0)
    indices = tl.arange(0, weights.shape[0])
    pivots = tl.full(weights.shape, 1.0, weights.dtype)
    for index in range(problem.reference.measure.count):
        is_pivot = indices == index
        column = tl.sum(tl.where(is_pivot[None, :], edge_weights, 0.0), 1)
        column = tl.where(is_pivot, 0.0, column)
        pivot_diagonal = tl.sum(tl.where(is_pivot, diagonal, 0.0))
        pivot = tl.sum(tl.where(indices > index, column, 0.0)) + pivot_diagonal
        pivot_row = tl.sum(tl.where(is_pivot[:, None], right_sides, 0.0), 0)
        factors = column * (1 / pivot)
        edge_weights += factors[:, None] * column[None, :]
        right_sides += factors[:, None] * pivot_row[None, :]
        diagonal += factors * pivot_diagonal
        pivots = tl.where(is_pivot, pivot, pivots)
    solutions = right_sides / pivots[:, None]
    return solutions - tl.sum(solutions * weights[:, None], 0)[None, :]


@triton.jit
def solve_by_conjugate_gradients(
    problem: Problem,
    edge_weights: tl.tensor,
    degrees: tl.tensor,
    right_side: tl.tensor,
    max_iterations: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Solve ``L x = right_side`` ``(m,)`` for x of weighted mean 0; also return if it converged."""
    weights = problem.reference_weights
    preconditioner = divide_or_zero(1.0, degrees + 1e-2 * weights)
    unit = tl.max(tl.abs(right_side))  # keeps the squared norms in range
    residual = (right_side - weights * tl.sum(right_side)) * divide_or_zero(1.0, unit)
    direction = residual * preconditioner
    squared_norm = tl.sum(residual * direction)
    threshold = squared_norm * (CG_TOLERANCE * CG_TOLERANCE)
    solution = tl.zeros_like(weights)
    iteration_count = 0
    while (squared_norm > threshold) & (iteration_count < max_iterations):
        product = tl.sum(edge_weights * (direction[:, None] - direction[None, :]), 1)
        step_size = squared_norm / tl.sum(direction * product)
        solution += step_size * direction
        residual -= step_size * product
        next_squared_norm = tl.sum(residual * residual * preconditioner)
        direction = residual * preconditioner + (next_squared_norm / squared_norm) * direction
        squared_norm = next_squared_norm
        iteration_count += 1
    return (solution - tl.sum(solution * weights)) * unit, squared_norm <= threshold
