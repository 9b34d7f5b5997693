"""The adjoint system of the entropic map. ``solvers/entropic/adjoint.py`` derives it.

For a loss with gradient ``b_j G_j`` at the map, mass from ``j`` to ``i`` has the value
``z_ij = <G_j, x_i> - l_j``, and ``z_i = sum_j p_ij z_ij``. With the multipliers ``l`` that make
the columns of ``P_ij (z_ij - z_i)`` sum to 0, that matrix is the gradient with respect to the
logits, and ``z_i`` is the gradient with respect to ``a_i``.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import constants
from .arguments import BatchArguments, PassSettings
from .gibbs import (
    GibbsKernel,
    Problem,
    compute_plan_tile,
    load_stored_tile,
    load_target_coordinate,
    load_target_weights,
)
from .laplacian import (
    compute_edge_weights,
    make_weight_perturbation,
    solve_by_conjugate_gradients,
    solve_by_elimination,
    subtract_median,
)
from .measures import (
    Measure,
    compute_feature_scales,
    divide_or_zero,
    load_points,
    multiply_matrices,
)
from .standardization import load_centered_points

MIN_CG_SIZE = tl.constexpr(32)  # for fewer reference points, elimination takes no more steps


class GradOutput(NamedTuple):
    """The gradient with respect to one solve's values."""

    matrix: Measure  # (m, d)
    factors: tl.tensor  # (m,), which turn its rows into G_j
    stored_products: tl.tensor  # a pointer to its products with the centered points, or absent
    coordinates: tuple[tl.tensor, ...]  # (m,) for each packed axis: G_j over the target's scale


class Adjoint(NamedTuple):
    """A solved adjoint system. The multipliers are ``coarse + fine``, each ``(m,)``.

    ``fine`` is subtracted after the large terms have cancelled.
    """

    kernel: GibbsKernel
    coarse: tl.tensor
    fine: tl.tensor


class AdjointTile(NamedTuple):
    """Some rows of the adjoint."""

    plan: tl.tensor  # (m, rows): P_ij
    log_conditional: tl.tensor  # (m, rows), as in PlanTile
    point_values: tl.tensor  # (rows,): z_i
    grad_logits: tl.tensor  # (m, rows): P_ij (z_ij - z_i)


@triton.jit
def make_grad_output(
    batch: BatchArguments,
    settings: PassSettings,
    problem: Problem,
    matrix: Measure,
    stored_products: tl.tensor,
    TILING: tl.constexpr,
) -> GradOutput:
    """Describe the gradient ``matrix`` ``(m, d)`` with respect to one solve's values."""
    weights = problem.reference_weights
    factors = divide_or_zero(compute_feature_scales(batch, settings, weights), weights)
    coordinates = ()
    for axis in tl.static_range(TILING.packed_dim):
        values = load_points(matrix, tl.arange(0, TILING.size), axis, tl.float32)
        coordinates += (values * (factors / problem.target.statistics.scale),)
    return GradOutput(matrix, factors, stored_products, coordinates)


@triton.jit
def compute_products(
    problem: Problem, grad_output: GradOutput, rows: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return ``<G_j, x_i>`` as ``(m, rows)``, for standardized and uncompressed points."""
    target, indices = problem.target, tl.arange(0, TILING.size)
    products = tl.zeros((TILING.size, rows.shape[0]), target.mass.dtype)
    factors = grad_output.factors / target.statistics.scale
    if TILING.packed_dim > 0:
        for axis in tl.static_range(TILING.packed_dim):
            coordinates = load_target_coordinate(problem, rows, axis)
            products = tl.fma(
                coordinates[None, :], grad_output.coordinates[axis][:, None], products
            )
    elif isinstance(grad_output.stored_products, tl.tensor):
        products = load_stored_tile(problem, grad_output.stored_products, rows, TILING)
        products *= factors[:, None]
    else:
        for chunk in range(tl.cdiv(target.measure.dim, TILING.columns)):
            columns = chunk * TILING.columns + tl.arange(0, TILING.columns)
            x = load_centered_points(target.measure, target.center, rows, chunk, TILING)
            gradients = load_points(grad_output.matrix, indices[:, None], columns[None, :], x.dtype)
            products = multiply_matrices(gradients, tl.trans(x), products)
        products *= factors[:, None]
    return products


@triton.jit
def compute_adjoint_tile(
    problem: Problem,
    grad_output: GradOutput,
    adjoint: Adjoint,
    rows: tl.tensor,
    TILING: tl.constexpr,
) -> AdjointTile:
    """Compute the adjoint for the target points ``rows``."""
    tile = compute_plan_tile(problem, adjoint.kernel, rows, TILING)
    values = compute_products(problem, grad_output, rows, TILING) - adjoint.coarse[:, None]
    coarse_means = tl.sum(tile.conditional * values, 0)
    values = values - coarse_means[None, :] - adjoint.fine[:, None]
    fine_means = tl.sum(tile.conditional * values, 0)
    plan = tile.conditional * tile.weights[None, :]
    grad_logits = plan * (values - fine_means[None, :])
    return AdjointTile(plan, tile.log_conditional, coarse_means + fine_means, grad_logits)


@triton.jit
def compute_adjoint_right_side(
    problem: Problem,
    grad_output: GradOutput,
    kernel: GibbsKernel,
    coarse: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Return the column sums ``(m,)`` that the fine multipliers must cancel."""
    adjoint = Adjoint(kernel, coarse, tl.zeros_like(coarse))
    totals = tl.zeros((TILING.size, TILING.rows), coarse.dtype)
    for start in range(0, problem.point_count, TILING.rows):
        rows = start + tl.arange(0, TILING.rows)
        totals += compute_adjoint_tile(problem, grad_output, adjoint, rows, TILING).grad_logits
    return tl.sum(totals, 1)


@triton.jit
def compute_map_products(
    problem: Problem, grad_output: GradOutput, kernel: GibbsKernel, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return ``<G_j, T_j>`` times the marginal ``(m,)``, and whether ``<G_j, x_i>`` varies with j.

    If it does not, as for the sum of the maps, the loss does not depend on the plan.
    """
    totals = tl.zeros((TILING.size, TILING.rows), tl.float32)
    ranges = tl.zeros((TILING.rows,), tl.float32)
    has_weight = (problem.reference_weights > 0)[:, None]
    for start in range(0, problem.point_count, TILING.rows):
        rows = start + tl.arange(0, TILING.rows)
        tile = compute_plan_tile(problem, kernel, rows, TILING)
        products = compute_products(problem, grad_output, rows, TILING)
        totals += tile.conditional * tile.weights[None, :] * products
        maxima = tl.max(tl.where(has_weight, products, float("-inf")), 0)
        ranges += maxima - tl.min(tl.where(has_weight, products, float("inf")), 0)
    return tl.sum(totals, 1), tl.sum(ranges) != 0


@triton.jit
def solve_adjoint_in_float32(
    problem: Problem,
    grad_output: GradOutput,
    kernel: GibbsKernel,
    marginal: tl.tensor,
    resolves_weak_edges: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[Adjoint, tl.tensor, tl.tensor]:
    """Return the adjoint, the gradients' relative error, and whether the loss depends on the plan.

    That error is the one that the potential leaves.

    Added mass must cross the weakest edges, so gradients with respect to weights need
    ``resolves_weak_edges``. The error then includes the next Newton step, and its rounding.
    """
    weights, size = problem.reference_weights, problem.reference.measure.count
    map_products, depends_on_plan = compute_map_products(problem, grad_output, kernel, TILING)
    coarse = tl.where(depends_on_plan, divide_or_zero(map_products, marginal), 0.0)
    right_side = compute_adjoint_right_side(problem, grad_output, kernel, coarse, TILING)
    edge_weights, marginal = compute_edge_weights(problem, kernel, TILING)
    degrees, residual = tl.sum(edge_weights, 1), weights - marginal
    ROUNDING: tl.constexpr = constants.MARGINAL_ROUNDING_FACTOR * constants.FLOAT32_EPSILON
    error = constants.EDGE_ERROR_FACTOR * (tl.sum(tl.abs(residual)) + ROUNDING) / tl.sum(degrees)

    fine = tl.zeros_like(weights)
    is_solved = False
    if TILING.size >= MIN_CG_SIZE:  # noqa: SIM102 (evaluated at compile time)
        if ~resolves_weak_edges:
            fine, is_solved = solve_by_conjugate_gradients(
                problem, edge_weights, degrees, right_side, size
            )
    if ~is_solved:
        columns = tl.arange(0, 4)[None, :]
        probe = ROUNDING * make_weight_perturbation(weights)
        right_sides = tl.where(columns == 1, residual[:, None], probe[:, None])
        right_sides = tl.where(columns == 0, right_side[:, None], right_sides)
        solutions = solve_by_elimination(problem, edge_weights, 0.0, right_sides)
        fine = tl.sum(tl.where(columns == 0, solutions, 0.0), 1)
        is_probe = (columns > 0) & (weights > 0)[:, None] & resolves_weak_edges
        max_step = tl.max(tl.max(tl.where(is_probe, tl.abs(solutions), 0.0), 1))
        error = tl.where(max_step > error, max_step, error)
    return Adjoint(kernel, coarse, fine), tl.where(size == 1, 0.0, error), depends_on_plan


@triton.jit
def solve_adjoint_in_float64(
    problem: Problem, grad_output: GradOutput, kernel: GibbsKernel, TILING: tl.constexpr
) -> Adjoint:
    """Solve twice: the second solve removes the rounding of a far point's large values."""
    coarse, fine = tl.zeros_like(kernel.logits), tl.zeros_like(kernel.logits)
    solve_count = 0
    while solve_count < 2:  # not unrolled, which would double the compile time
        coarse = fine
        right_side = compute_adjoint_right_side(problem, grad_output, kernel, coarse, TILING)
        edge_weights, _ = compute_edge_weights(problem, kernel, TILING)
        fine = tl.sum(solve_by_elimination(problem, edge_weights, 0.0, right_side[:, None]), 1)
        fine = subtract_median(fine, problem.reference_weights)
        solve_count += 1
    return Adjoint(kernel, coarse, fine)


@triton.jit
def sum_adjoint(
    problem: Problem, grad_output: GradOutput, adjoint: Adjoint, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the gradient with respect to log epsilon, and the weighted mean of ``z_i``.

    Rows and columns of the logits' gradient sum to 0, so the logarithms of the conditional plan
    can replace the logits. They are far smaller, and so is their rounding.
    """
    totals = tl.zeros((TILING.size, TILING.rows), adjoint.fine.dtype)
    point_values = tl.zeros((TILING.rows,), adjoint.fine.dtype)
    for start in range(0, problem.point_count, TILING.rows):
        rows = start + tl.arange(0, TILING.rows)
        tile = compute_adjoint_tile(problem, grad_output, adjoint, rows, TILING)
        totals += tile.grad_logits * tl.maximum(tile.log_conditional, -1e3)
        point_values += tile.point_values * load_target_weights(problem, rows)
    return -tl.sum(tl.sum(totals, 0)), tl.sum(point_values)
