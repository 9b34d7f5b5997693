"""The float32 launch of each pass, which takes the ordinary rows and marks the others.

The grid is (B, splits, R). Every split of a row repeats its solve, which is deterministic, and
writes its own chunks of columns. That fills a GPU from a small batch without another launch.
"""

import triton
import triton.language as tl

from .. import constants
from .adjoint import make_grad_output, solve_adjoint_in_float32, sum_adjoint
from .arguments import BatchArguments, ForwardOutputs, Gradients, PassSettings, Shape, Workspace
from .ascent import (
    compute_initial_potential,
    compute_tolerance,
    count_stages,
    maximize_dual,
    solve_with_epsilon_scaling,
)
from .gibbs import Problem, load_centered_coordinate, make_gibbs_kernel
from .gradients import (
    BackwardState,
    get_gradient_matrices,
    store_gradients,
)
from .maps import store_maps, store_solution
from .measures import (
    Measure,
    compute_feature_scales,
    get_matrix,
    get_reference,
    get_target,
    load_blur,
    load_weights,
)
from .preparation import (
    SIZE_ARGUMENTS,
    get_header,
    get_packed_points,
    get_score_matrices,
    get_stored_center,
    get_target_radii,
)
from .standardization import (
    StandardizedMeasure,
    compute_standardized_radii,
    compute_statistics,
    get_max_bulk_radius,
    load_normalized_weights,
)

MAX_MASS = tl.constexpr(1e30)  # this, or its inverse, leaves float32 room to normalize
MAX_LENGTH = tl.constexpr(1e12)  # likewise for the product of two lengths
# A split's estimates: the relative error that the potential leaves, or infinity if the row was not
# solved; the norm of the multipliers; and the squared norms from `store_gradients`.
ESTIMATE_LENGTH = tl.constexpr(4)
PRODUCT_ROUNDING_FACTOR = tl.constexpr(2.0)  # of three TF32 products, over float32's


@triton.jit
def load_standardized_measure(
    measure: Measure,
    header: tl.tensor,
    radii: tl.tensor,
    includes_zero_weights: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[StandardizedMeasure, tl.tensor]:
    """Return a prepared measure, and whether it is valid, within range and free of outliers."""
    mass, center = tl.load(header), get_stored_center(header, measure.dim)
    statistics = compute_statistics(measure, center, radii, mass, mass, (), TILING)
    is_ordinary = (mass > 1 / MAX_MASS) & (mass < MAX_MASS)
    is_ordinary &= (statistics.scale > 1 / MAX_LENGTH) & (statistics.scale < MAX_LENGTH)
    is_ordinary &= statistics.max_stored_radius < MAX_LENGTH
    max_bulk_radius = get_max_bulk_radius(statistics, includes_zero_weights)
    if max_bulk_radius > 0:
        masses = tl.zeros((TILING.scan_rows,), tl.float32)
        for start in range(0, measure.count, TILING.scan_rows):
            rows = start + tl.arange(0, TILING.scan_rows)
            is_beyond = tl.load(radii + rows, rows < measure.count, 0.0) > max_bulk_radius
            masses += tl.where(is_beyond, load_weights(measure, rows, tl.float32), 0.0)
        is_ordinary &= tl.sum(masses) >= (1.001 - constants.BULK_FRACTION) * mass
    side = StandardizedMeasure(measure, center, radii, mass, mass, statistics, (), ())
    return side, is_ordinary


@triton.jit
def load_problem(
    batch: BatchArguments,
    shape: Shape,
    workspace: Workspace,
    epsilon: tl.tensor,
    includes_zero_weights: tl.tensor,
    MATRIX_COUNT: tl.constexpr,
    TILING: tl.constexpr,
) -> tuple[Problem, tl.tensor]:
    """Return this program's problem, and whether float32 can solve it."""
    row, reference_index = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    measure = get_target(batch, shape, row)
    header = get_header(workspace, shape, batch.reference_count + row)
    radii = get_target_radii(batch, shape, workspace, measure)
    target, is_ordinary = load_standardized_measure(
        measure, header, radii, includes_zero_weights, TILING
    )
    reference_measure = get_reference(batch, shape, reference_index)
    reference, is_reference_ordinary = load_standardized_measure(
        reference_measure,
        get_header(workspace, shape, reference_index),
        workspace.radii + reference_measure.start,
        False,
        TILING,
    )
    max_score = target.statistics.max_radius * reference.statistics.max_radius
    is_ordinary &= is_reference_ordinary & (max_score <= constants.MAX_UNCOMPRESSED_RADIUS)
    is_ordinary &= max_score <= constants.MAX_FLOAT32_LOGIT * epsilon

    indices = tl.arange(0, TILING.size)
    weights = load_normalized_weights(reference, indices)
    vectors = weights, compute_standardized_radii(reference, indices, TILING)
    if TILING.packed_dim > 0:
        coordinates = ()
        for axis in tl.static_range(TILING.packed_dim):
            coordinates += (load_centered_coordinate(reference, indices, axis),)
        count = tl.load(header + 1).to(tl.int32, bitcast=True)
        packed_points = get_packed_points(workspace, measure)
        problem = Problem(target, reference, *vectors, count, (), coordinates, packed_points)
    else:
        scores, _ = get_score_matrices(
            batch, workspace, measure, reference_index, MATRIX_COUNT, TILING
        )
        problem = Problem(target, reference, *vectors, measure.count, scores, (), ())
    return problem, is_ordinary


@triton.jit
def get_estimates(
    workspace: Workspace, index: tl.tensor, split: tl.tensor, split_count: tl.tensor
) -> tl.tensor:
    """Return the pointer to the estimates of one split of solve ``index``."""
    return workspace.estimates + (index * split_count + split) * ESTIMATE_LENGTH


@triton.jit
def estimate_gradient_error(
    workspace: Workspace,
    index: tl.tensor,
    split_count: tl.tensor,
    dim: tl.tensor,
    epsilon: tl.tensor,
    needs_reference_points: tl.tensor,
) -> tl.tensor:
    """Return the relative error of one solve's float32 gradients, from its splits' estimates.

    The logits' gradient is a difference that is then divided by epsilon. So are the scores, whose
    rounding grows with the square root of the dimension. A zero or non-finite ``grad_output`` has
    no rounding error, since float64 would give the same result.
    """
    estimates = get_estimates(workspace, index, 0, split_count)
    error = tl.load(estimates)
    map_squares, reference_squares = 0.0, 0.0
    for split in range(split_count):
        map_squares += tl.load(estimates + split * ESTIMATE_LENGTH + 2)
        reference_squares += tl.load(estimates + split * ESTIMATE_LENGTH + 3)
    map_norm = tl.sqrt(map_squares)
    result_norm = tl.where(needs_reference_points, tl.sqrt(reference_squares), map_norm)
    cancellation = (tl.load(estimates + 1) + map_norm) / tl.minimum(map_norm, result_norm)
    rounding = tl.maximum(cancellation, tl.sqrt(1.0 * dim)) * constants.FLOAT32_EPSILON / epsilon
    rounding = rounding.to(tl.float32) * PRODUCT_ROUNDING_FACTOR
    has_rounding = (map_norm > 0) & (map_norm < float("inf"))
    return tl.where(has_rounding & (rounding > error), rounding, error)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def solve_in_float32(
    batch: BatchArguments,
    settings: PassSettings,
    workspace: Workspace,
    outputs: ForwardOutputs,
    point_count: tl.tensor,
    reference_size: tl.tensor,
    dim: tl.tensor,
    row_stride: tl.tensor,
    point_stride: tl.tensor,
    column_stride: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Solve, and store the maps and the marginal error."""
    shape = Shape(point_count, reference_size, dim, row_stride, point_stride, column_stride)
    index = tl.program_id(0).to(tl.int64) * batch.reference_count + tl.program_id(2)
    split, split_count = tl.program_id(1), tl.num_programs(1)
    epsilon, _ = load_blur(batch, tl.float32)
    problem, is_ordinary = load_problem(batch, shape, workspace, epsilon, False, 1, TILING)
    error = float("inf")
    if is_ordinary:
        solution = solve_with_epsilon_scaling(
            problem,
            epsilon,
            compute_initial_potential(problem, epsilon),
            count_stages(problem, epsilon),
            compute_tolerance(problem, settings.tol),
            settings.max_iterations,
            TILING,
        )
        values = get_matrix(outputs.maps, shape, index)
        scales = compute_feature_scales(batch, settings, problem.reference_weights)
        store_maps(problem, epsilon, solution, values, scales, split, split_count, TILING)
        if split == 0:
            store_solution(outputs, index, values, epsilon, solution)
        error = tl.where(solution.iteration_count < settings.max_iterations, solution.error, error)
    tl.store(get_estimates(workspace, index, split, split_count), error)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def compute_vjp_in_float32(
    batch: BatchArguments,
    settings: PassSettings,
    workspace: Workspace,
    potentials: tl.tensor,
    grad_output: tl.tensor,
    gradients: Gradients,
    point_count: tl.tensor,
    reference_size: tl.tensor,
    dim: tl.tensor,
    row_stride: tl.tensor,
    point_stride: tl.tensor,
    column_stride: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_point_stride: tl.tensor,
    grad_column_stride: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Tighten the forward pass's potentials, and store the gradients and their error estimates."""
    shape = Shape(point_count, reference_size, dim, row_stride, point_stride, column_stride)
    row, reference_index = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    index = row * batch.reference_count + reference_index
    split, split_count = tl.program_id(1), tl.num_programs(1)
    epsilon, log_epsilon_derivative = load_blur(batch, tl.float32)
    problem, is_ordinary = load_problem(
        batch, shape, workspace, epsilon, gradients.needs_weights, 2, TILING
    )
    error, multiplier_norm, map_squares, reference_squares = float("inf"), 0.0, 0.0, 0.0
    if is_ordinary:
        target, weights = problem.target, problem.reference_weights
        matrix, indices = get_matrix(grad_output, shape, index), tl.arange(0, TILING.size)
        potential = tl.load(potentials + matrix.start + indices, indices < matrix.count, 0.0)
        FLOOR: tl.constexpr = constants.TOLERANCE_FLOOR_FACTOR * constants.FLOAT32_EPSILON
        tol = tl.maximum(settings.tol * constants.BACKWARD_TOLERANCE_FACTOR, FLOOR)
        solution = maximize_dual(
            problem,
            epsilon,
            potential.to(tl.float32) / epsilon,
            compute_tolerance(problem, tl.minimum(tol, settings.tol)),
            settings.max_iterations,
            TILING,
        )
        kernel = make_gibbs_kernel(problem, epsilon, solution.potential, solution.log_scaling)

        if TILING.packed_dim > 0:
            products = ()
        else:
            _, products = get_score_matrices(
                batch, workspace, target.measure, reference_index, 2, TILING
            )
        grad_maps = make_grad_output(batch, settings, problem, matrix, products, TILING)
        adjoint, error, depends_on_plan = solve_adjoint_in_float32(
            problem, grad_maps, kernel, solution.marginal, gradients.needs_weights, TILING
        )
        multiplier_norm = tl.sqrt(tl.sum(adjoint.fine * weights * adjoint.fine * weights))
        grad_log_epsilon, mean_point_value = sum_adjoint(problem, grad_maps, adjoint, TILING)

        unpacked = Problem(
            target,
            problem.reference,
            weights,
            problem.reference_radii,
            target.measure.count,
            problem.stored_scores,
            problem.reference_coordinates,
            (),
        )
        state = BackwardState(
            unpacked, epsilon, grad_maps, adjoint, (), grad_log_epsilon, mean_point_value
        )
        grad_shape = Shape(
            point_count, reference_size, dim, grad_row_stride, grad_point_stride, grad_column_stride
        )
        matrices = get_gradient_matrices(batch, gradients, grad_shape, row, reference_index)
        map_squares, reference_squares = store_gradients(
            state, gradients, matrices, split, split_count, TILING
        )
        grad_blur = grad_log_epsilon * target.statistics.scale * log_epsilon_derivative
        tl.store(gradients.blur + index, grad_blur, gradients.needs_blur & (split == 0))
        # If the loss ignores the plan, no large terms cancel, so rounding is negligible.
        map_squares = tl.where(depends_on_plan, map_squares, 0.0)
    estimates = get_estimates(workspace, index, split, split_count)
    tl.store(estimates, error)
    tl.store(estimates + 1, multiplier_norm)
    tl.store(estimates + 2, map_squares)
    tl.store(estimates + 3, reference_squares)
