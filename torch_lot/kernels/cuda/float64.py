"""The float64 launch of each pass, which recomputes the rows that float32 did not finish.

It is always issued, so that the host need not know whether there are any. Program ``p`` takes the
solves ``p, p + programs, ...``, writes their status, and skips those that are finished. It starts
from the user's tensors, so it shares no rounding with the float32 launches.
"""

import triton
import triton.language as tl

from .. import constants
from ..interface import RowStatus
from .adjoint import Adjoint, GradOutput, make_grad_output, solve_adjoint_in_float64, sum_adjoint
from .arguments import BatchArguments, ForwardOutputs, Gradients, PassSettings, Shape, Workspace
from .ascent import (
    Solution,
    compute_initial_potential,
    compute_tolerance,
    count_stages,
    solve_with_epsilon_scaling,
)
from .float32 import estimate_gradient_error, get_estimates
from .gibbs import GibbsKernel, Problem, make_gibbs_kernel
from .gradients import (
    BackwardState,
    get_gradient_matrices,
    store_gradients,
)
from .maps import store_maps, store_solution
from .measures import (
    compute_feature_scales,
    fill_points,
    get_matrix,
    get_reference,
    get_target,
    load_blur,
)
from .newton import refine_with_newton, solve_with_newton
from .outliers import standardize_in_float64
from .standardization import compute_standardized_radii, load_normalized_weights

SUCCESS = tl.constexpr(RowStatus.SUCCESS)
NEEDS_FALLBACK = tl.constexpr(RowStatus.NEEDS_FALLBACK)
EMPTY = tl.constexpr(RowStatus.EMPTY)
MAX_RADIUS = tl.constexpr(1e117)  # keeps the scores finite

# These kernels are large and rarely do work, so they are compiled once for all sizes and strides.
INTEGER_ARGUMENTS = [*Shape._fields, "solve_count", "split_count"]
GRADIENT_STRIDES = ["grad_row_stride", "grad_point_stride", "grad_column_stride"]


@triton.jit
def make_problem(
    batch: BatchArguments,
    shape: Shape,
    index: tl.tensor,
    epsilon: tl.tensor,
    includes_zero_weights: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[Problem, tl.tensor, tl.tensor]:
    """Return the problem of solve ``index``, its status so far, and its target's largest radius."""
    measure = get_target(batch, shape, index // batch.reference_count)
    target, max_radius = standardize_in_float64(measure, includes_zero_weights, TILING)
    reference_measure = get_reference(batch, shape, index % batch.reference_count)
    reference, _ = standardize_in_float64(reference_measure, False, TILING)
    is_valid = (epsilon > 0) & (reference.mass > 0) & (target.mass + reference.mass < float("inf"))
    is_valid &= target.statistics.max_stored_radius < MAX_RADIUS
    is_valid &= reference.statistics.max_stored_radius < MAX_RADIUS
    status = tl.where(is_valid, tl.where(target.mass == 0, EMPTY, SUCCESS), NEEDS_FALLBACK)
    indices = tl.arange(0, TILING.size)
    weights = load_normalized_weights(reference, indices)
    radii = compute_standardized_radii(reference, indices, TILING)
    return Problem(target, reference, weights, radii, measure.count, (), (), ()), status, max_radius


@triton.jit
def get_fill_value(settings: PassSettings, status: tl.tensor) -> tl.tensor:
    """Return the value of every result of a row that has no solution."""
    return tl.where((status == EMPTY) & settings.empty_is_zero, 0.0, float("nan"))


@triton.jit
def find_solution(
    problem: Problem, epsilon: tl.tensor, settings: PassSettings, TILING: tl.constexpr
) -> Solution:
    """Run the ascent and, if it stalls, start again with Newton steps."""
    potential = compute_initial_potential(problem, epsilon)
    stage_count, tolerance = (
        count_stages(problem, epsilon),
        compute_tolerance(problem, settings.tol),
    )
    solution = Solution(potential, potential, potential, epsilon, 0)
    max_iterations = settings.max_iterations
    spent = 0
    is_active = True
    while is_active:
        if spent > 0:
            potential = solve_with_newton(problem, epsilon, settings.max_newton_steps - 1, TILING)
            stage_count, max_iterations = 0, 1
            spent += settings.max_newton_steps - 1
        solution = solve_with_epsilon_scaling(
            problem, epsilon, potential, stage_count, tolerance, max_iterations, TILING
        )
        spent += solution.iteration_count
        is_active = (spent == settings.max_iterations) & (settings.max_newton_steps > 0)
    return Solution(
        solution.potential, solution.log_scaling, solution.marginal, solution.error, spent
    )


@triton.jit
def solve_row(
    batch: BatchArguments,
    shape: Shape,
    settings: PassSettings,
    outputs: ForwardOutputs,
    index: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Store the results of solve ``index``, and return its status."""
    epsilon, _ = load_blur(batch, tl.float64)
    problem, status, _ = make_problem(batch, shape, index, epsilon, False, TILING)
    values = get_matrix(outputs.maps, shape, index)
    if status == SUCCESS:
        solution = find_solution(problem, epsilon, settings, TILING)
        if solution.error <= settings.tol:
            scales = compute_feature_scales(batch, settings, problem.reference_weights)
            store_maps(problem, epsilon, solution, values, scales, 0, 1, TILING)
            store_solution(outputs, index, values, epsilon, solution)
        else:
            status = NEEDS_FALLBACK
    if status != SUCCESS:
        value = get_fill_value(settings, status)
        fill_points(values, value, TILING)
        vector = tl.zeros((TILING.size,), tl.float32) + value
        store_solution(outputs, index, values, epsilon, Solution(vector, vector, vector, value, 0))
    return status


@triton.jit(do_not_specialize=INTEGER_ARGUMENTS)
def solve_in_float64(
    batch: BatchArguments,
    settings: PassSettings,
    workspace: Workspace,
    outputs: ForwardOutputs,
    statuses: tl.tensor,
    solve_count: tl.tensor,
    split_count: tl.tensor,
    point_count: tl.tensor,
    reference_size: tl.tensor,
    dim: tl.tensor,
    row_stride: tl.tensor,
    point_stride: tl.tensor,
    column_stride: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Finish the forward pass."""
    shape = Shape(point_count, reference_size, dim, row_stride, point_stride, column_stride)
    for index in range(tl.program_id(0), solve_count, tl.num_programs(0)):
        wide_index = tl.cast(index, tl.int64)
        status = SUCCESS
        if ~(tl.load(get_estimates(workspace, wide_index, 0, split_count)) <= settings.tol):
            status = solve_row(batch, shape, settings, outputs, wide_index, TILING)
        tl.store(statuses + index, status)


@triton.jit
def solve_adjoints(
    problem: Problem,
    epsilon: tl.tensor,
    potential: tl.tensor,
    grad_output: GradOutput,
    settings: PassSettings,
    resolves_weak_edges: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[BackwardState, tl.tensor]:
    """Refine ``potential`` and solve the adjoint; also return whether the refinement converged.

    With ``resolves_weak_edges`` that is done for two opposite perturbations of the reference's
    weights, which select the two sides of any non-differentiable point.
    """
    zeros, zero = tl.zeros_like(potential), tl.zeros_like(epsilon)
    first = Adjoint(GibbsKernel(zero, zeros, zeros), zeros, zeros)
    last = Adjoint(GibbsKernel(zero, zeros, zeros), zeros, zeros)
    grad_log_epsilon, mean_point_value = zero, zero
    side_count = tl.where(resolves_weak_edges, 2, 1)
    is_converged = True
    for side in range(side_count):
        potential, is_side_converged = refine_with_newton(
            problem,
            epsilon,
            potential,
            1 - 2 * side,
            resolves_weak_edges,
            settings.max_newton_steps,
            TILING,
        )
        is_converged &= is_side_converged
        kernel = make_gibbs_kernel(problem, epsilon, potential, zeros)
        last = solve_adjoint_in_float64(problem, grad_output, kernel, TILING)
        if side == 0:
            first = last
        side_grad_log_epsilon, side_mean = sum_adjoint(problem, grad_output, last, TILING)
        grad_log_epsilon += side_grad_log_epsilon / side_count
        mean_point_value += side_mean / side_count
    state = BackwardState(
        problem, epsilon, grad_output, first, last, grad_log_epsilon, mean_point_value
    )
    return state, is_converged


@triton.jit
def compute_row_vjp(
    batch: BatchArguments,
    shape: Shape,
    grad_shape: Shape,
    settings: PassSettings,
    potentials: tl.tensor,
    grad_output: tl.tensor,
    gradients: Gradients,
    index: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Store the gradients of solve ``index``, and return its status."""
    epsilon, log_epsilon_derivative = load_blur(batch, tl.float64)
    problem, status, max_radius = make_problem(
        batch, shape, index, epsilon, gradients.needs_weights, TILING
    )
    status = tl.where(max_radius > constants.MAX_DIFFERENTIABLE_RADIUS, NEEDS_FALLBACK, status)
    row, reference_index = index // batch.reference_count, index % batch.reference_count
    matrices = get_gradient_matrices(batch, gradients, grad_shape, row, reference_index)
    grad_blur = tl.zeros_like(epsilon)
    if status == SUCCESS:
        matrix, indices = get_matrix(grad_output, shape, index), tl.arange(0, TILING.size)
        potential = tl.load(potentials + matrix.start + indices, indices < matrix.count, 0.0)
        state, is_converged = solve_adjoints(
            problem,
            epsilon,
            potential / epsilon,
            make_grad_output(batch, settings, problem, matrix, (), TILING),
            settings,
            gradients.needs_weights,
            TILING,
        )
        if is_converged:
            store_gradients(state, gradients, matrices, 0, 1, TILING)
            scale = problem.target.statistics.scale
            grad_blur = state.grad_log_epsilon * scale * log_epsilon_derivative
        else:
            status = NEEDS_FALLBACK
    if status != SUCCESS:
        value = get_fill_value(settings, status)
        grad_blur = value.to(tl.float64)
        if gradients.needs_points:
            fill_points(matrices.points, value, TILING)
        if gradients.needs_weights:
            fill_points(matrices.weights, value, TILING)
        if gradients.needs_reference_points:
            fill_points(matrices.reference_points, value, TILING)
    tl.store(gradients.blur + index, grad_blur, gradients.needs_blur)
    return status


@triton.jit(do_not_specialize=[*INTEGER_ARGUMENTS, *GRADIENT_STRIDES])
def compute_vjp_in_float64(
    batch: BatchArguments,
    settings: PassSettings,
    workspace: Workspace,
    potentials: tl.tensor,
    grad_output: tl.tensor,
    gradients: Gradients,
    statuses: tl.tensor,
    solve_count: tl.tensor,
    split_count: tl.tensor,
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
    """Finish the backward pass."""
    shape = Shape(point_count, reference_size, dim, row_stride, point_stride, column_stride)
    grad_shape = Shape(
        point_count, reference_size, dim, grad_row_stride, grad_point_stride, grad_column_stride
    )
    epsilon, _ = load_blur(batch, tl.float32)
    for index in range(tl.program_id(0), solve_count, tl.num_programs(0)):
        wide_index = tl.cast(index, tl.int64)
        error = estimate_gradient_error(
            workspace, wide_index, split_count, dim, epsilon, gradients.needs_reference_points
        )
        status = SUCCESS
        if ~(error <= constants.FALLBACK_ERROR_FACTOR * settings.tol):
            status = compute_row_vjp(
                batch,
                shape,
                grad_shape,
                settings,
                potentials,
                grad_output,
                gradients,
                wide_index,
                TILING,
            )
        tl.store(statuses + index, status)
