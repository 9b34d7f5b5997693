"""Write the results of the forward pass."""

import triton
import triton.language as tl

from .. import constants
from .arguments import ForwardOutputs
from .ascent import Solution
from .gibbs import Problem, compute_plan_tile, make_gibbs_kernel, sum_packed_plan
from .measures import Measure, locate_points, multiply_for_output
from .standardization import get_chunk, load_centered_points


@triton.jit
def store_maps(
    problem: Problem,
    epsilon: tl.tensor,
    solution: Solution,
    values: Measure,
    feature_scales: tl.tensor,
    first_chunk: tl.tensor,
    chunk_step: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Store the barycentric projection times ``feature_scales`` ``(m,)``, in some chunks.

    A reference point that receives no mass maps to the target's center.
    """
    kernel = make_gibbs_kernel(problem, epsilon, solution.potential, solution.log_scaling)
    measure, center = problem.target.measure, problem.target.center
    indices = tl.arange(0, TILING.size)
    inverse_marginal = 1 / (solution.marginal + constants.TINY)
    if TILING.packed_dim > 0:
        for axis in tl.static_range(TILING.packed_dim):
            maps = sum_packed_plan(problem, kernel, axis, TILING) * inverse_marginal
            maps = maps + tl.load(center.offset + axis) + tl.load(center.anchor + axis)
            pointers, mask = locate_points(values, indices, axis)
            tl.store(pointers, maps * feature_scales, mask)
    else:
        for chunk in range(first_chunk, tl.cdiv(measure.dim, TILING.columns), chunk_step):
            moments = tl.zeros((TILING.columns, TILING.size), epsilon.dtype)
            for start in range(0, measure.count, TILING.rows):
                rows = start + tl.arange(0, TILING.rows)
                tile = compute_plan_tile(problem, kernel, rows, TILING)
                points = load_centered_points(measure, center, rows, chunk, TILING)
                plan = tile.conditional * tile.weights[None, :]
                moments = multiply_for_output(tl.trans(points), tl.trans(plan), moments)
            maps = moments * inverse_marginal[None, :]
            maps += get_chunk(center.offset, chunk, measure.dim, TILING)[:, None]
            maps += get_chunk(center.anchor, chunk, measure.dim, TILING)[:, None]
            columns = chunk * TILING.columns + tl.arange(0, TILING.columns)
            pointers, mask = locate_points(values, indices[None, :], columns[:, None])
            tl.store(pointers, maps * feature_scales[None, :], mask)


@triton.jit
def store_solution(
    outputs: ForwardOutputs,
    index: tl.tensor,
    values: Measure,
    epsilon: tl.tensor,
    solution: Solution,
) -> None:
    """Store the error, the iteration count and the potential of solve ``index``."""
    tl.store(outputs.error + index, solution.error)
    tl.store(outputs.iterations + index, solution.iteration_count)
    potential = solution.potential.to(tl.float64) + solution.log_scaling.to(tl.float64)
    indices = tl.arange(0, potential.shape[0])
    mask = (indices < values.count) & outputs.saves_potentials
    tl.store(outputs.potentials + values.start + indices, potential * epsilon, mask)
