"""One entropic problem, and tiles of its plan.

The plan is ``P_ij = a_i p_ij``, with the conditional plan ``p = softmax_j(S_ij / epsilon + h_j)``,
the scores ``S_ij = <x_i, y_j>`` and the potential ``h``. Scores come from one of three sources:

- in up to ``MAX_PACKED_DIM`` dimensions, from the coordinates;
- otherwise in float32, from the matrix that an earlier launch stored;
- in float64, from a matrix product of the user's tensors.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .measures import load_points, multiply_matrices
from .standardization import (
    StandardizedMeasure,
    compute_compression_factors,
    load_centered_points,
    load_normalized_weights,
)

LOG2_E = tl.constexpr(1.4426950408889634)
GROUP_SIZE = tl.constexpr(4)  # threads that share one target point in the packed ascent


class Problem(NamedTuple):
    """The transport of one target to one reference. Vectors over the reference are padded."""

    target: StandardizedMeasure
    reference: StandardizedMeasure
    reference_weights: tl.tensor  # (m,), normalized
    reference_radii: tl.tensor  # (m,), standardized
    point_count: tl.tensor  # the number of points that tiles cover
    stored_scores: tl.tensor  # a pointer to (point_count, m) in the data's units, or absent
    reference_coordinates: tuple[
        tl.tensor, ...
    ]  # (m,) for each axis, in the data's units; or absent
    packed_points: tl.tensor  # a pointer to the points that have weight; if absent, tiles cover all


class GibbsKernel(NamedTuple):
    """``K_ij = exp2(score_factor * S_ij + logits_j) * scaling_j``, for scores in the data's units.

    Only ``scaling`` changes between iterations. The rounding of the large logits therefore stays
    the same, and float32 reaches marginal errors far below it.
    """

    score_factor: tl.tensor
    logits: tl.tensor  # (m,)
    scaling: tl.tensor  # (m,)


class PlanTile(NamedTuple):
    """Some rows of the plan, transposed: Triton spreads a tile's last axis over a warp."""

    weights: tl.tensor  # (rows,): a_i
    conditional: tl.tensor  # (m, rows): p_ij
    log_conditional: tl.tensor  # (m, rows): log(p_ij / scaling_j)


@triton.jit
def make_gibbs_kernel(
    problem: Problem, epsilon: tl.tensor, potential: tl.tensor, log_scaling: tl.tensor
) -> GibbsKernel:
    """Make the kernel for ``h = potential + log_scaling + log(b)``. Both terms are ``(m,)``."""
    unit = problem.target.statistics.scale * problem.reference.statistics.scale
    logits = tl.fma(potential, tl.full((), LOG2_E, unit.dtype), tl.log2(problem.reference_weights))
    return GibbsKernel(1 / epsilon / unit * LOG2_E, logits, tl.exp(log_scaling))


@triton.jit
def load_centered_coordinate(
    side: StandardizedMeasure, rows: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """Load one coordinate of float32 points minus their stored center. Padding is 0."""
    values = load_points(side.measure, rows, AXIS, tl.float32)
    values = values - tl.load(side.center.anchor + AXIS) - tl.load(side.center.offset + AXIS)
    return tl.where(rows < side.measure.count, values, 0.0)


@triton.jit
def load_target_coordinate(problem: Problem, rows: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Load one centered coordinate of the points that tiles cover, in the data's units."""
    if isinstance(problem.packed_points, tl.tensor):
        plane = problem.packed_points + (AXIS + 1) * problem.target.measure.count
        values = tl.load(plane + rows, rows < problem.point_count, 0.0)
    else:
        values = load_centered_coordinate(problem.target, rows, AXIS)
    return values


@triton.jit
def load_target_weights(problem: Problem, rows: tl.tensor) -> tl.tensor:
    """Load the normalized weights of the points that tiles cover."""
    if isinstance(problem.packed_points, tl.tensor):
        weights = tl.load(problem.packed_points + rows, rows < problem.point_count, 0.0)
    else:
        weights = load_normalized_weights(problem.target, rows)
    return weights


@triton.jit
def load_stored_tile(
    problem: Problem, matrix: tl.tensor, rows: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Load some rows of a stored ``(point_count, m)`` matrix. Padding is 0."""
    offsets = rows[None, :] * TILING.size + tl.arange(0, TILING.size)[:, None]
    return tl.load(matrix + offsets, (rows < problem.point_count)[None, :], 0.0)


@triton.jit
def compute_logits(
    problem: Problem, kernel: GibbsKernel, rows: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return the arguments ``(m, rows)`` of ``exp2`` in the Gibbs kernel."""
    logits = kernel.logits[:, None]
    if TILING.packed_dim > 0:
        for axis in tl.static_range(TILING.packed_dim):
            factors = problem.reference_coordinates[axis] * kernel.score_factor
            coordinates = load_target_coordinate(problem, rows, axis)
            logits = tl.fma(coordinates[None, :], factors[:, None], logits)
    elif isinstance(problem.stored_scores, tl.tensor):
        scores = load_stored_tile(problem, problem.stored_scores, rows, TILING)
        logits = tl.fma(scores, kernel.score_factor, logits)
    else:
        target, reference, indices = problem.target, problem.reference, tl.arange(0, TILING.size)
        scores = tl.zeros((TILING.size, rows.shape[0]), tl.float64)
        squares = tl.zeros(rows.shape, tl.float64)
        for chunk in range(tl.cdiv(target.measure.dim, TILING.columns)):
            x = load_centered_points(target.measure, target.center, rows, chunk, TILING)
            y = load_centered_points(reference.measure, reference.center, indices, chunk, TILING)
            scores = multiply_matrices(y, tl.trans(x), scores)
            squares += tl.sum(x * x, 1)
        radii = tl.sqrt(squares) * (1 / target.statistics.scale)
        scores *= compute_compression_factors(target.compression, radii)[None, :]
        factors = compute_compression_factors(reference.compression, problem.reference_radii)
        logits = tl.fma(scores, (factors * kernel.score_factor)[:, None], logits)
    return logits


@triton.jit
def compute_plan_tile(
    problem: Problem, kernel: GibbsKernel, rows: tl.tensor, TILING: tl.constexpr
) -> PlanTile:
    """Compute the plan for the target points ``rows``. The compiler drops an unused field."""
    logits = compute_logits(problem, kernel, rows, TILING)
    logits -= tl.max(logits, 0)[None, :]
    entries = tl.exp2(logits) * kernel.scaling[:, None]
    totals = tl.sum(entries, 0)
    log_conditional = logits * (1 / LOG2_E) - tl.log(totals)[None, :]
    weights = load_target_weights(problem, rows)
    return PlanTile(weights, entries * (1 / totals)[None, :], log_conditional)


@triton.jit
def get_group(vector: tl.tensor, START: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    """Return ``vector[START : START + LENGTH]`` with shape (LENGTH / GROUP_SIZE, 1, GROUP_SIZE)."""
    COUNT: tl.constexpr = vector.shape[0] // LENGTH
    groups = tl.reshape(vector, (COUNT, LENGTH // GROUP_SIZE, GROUP_SIZE))
    is_selected = tl.arange(0, COUNT)[:, None, None] == START // LENGTH
    return tl.sum(tl.where(is_selected, groups, 0.0), 0)[:, None, :]


@triton.jit
def sum_group(totals: tl.tensor, START: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Sum a group's tile over its points, and put it at ``START`` in a ``(SIZE,)`` vector of 0."""
    LENGTH: tl.constexpr = totals.shape[0] * GROUP_SIZE
    is_selected = tl.arange(0, SIZE // LENGTH)[:, None, None] == START // LENGTH
    return tl.reshape(tl.where(is_selected, tl.sum(totals, 1)[None, :, :], 0.0), (SIZE,))


@triton.jit
def sum_packed_plan(
    problem: Problem, kernel: GibbsKernel, AXIS: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """Return ``sum_i P_ij`` as ``(m,)`` or, unless ``AXIS`` is None, ``sum_i P_ij x_i[AXIS]``.

    Tiles are (m / GROUP_SIZE, rows, GROUP_SIZE). Triton spreads the last two axes over threads, so
    a softmax needs just four shuffles. The reference is a head and an optional tail, whose sizes
    are powers of two: 70 points cost 64 + 8 exponentials, not 128.
    """
    TAIL: tl.constexpr = TILING.tail_size
    HEAD: tl.constexpr = TILING.size // 2 if TAIL > 0 else TILING.size
    head_totals = tl.zeros((HEAD // GROUP_SIZE, TILING.solve_rows, GROUP_SIZE), tl.float32)
    head_scaling = get_group(kernel.scaling, 0, HEAD)
    head_vectors = (get_group(kernel.logits, 0, HEAD),)
    if TAIL > 0:
        tail_totals = tl.zeros((TAIL // GROUP_SIZE, TILING.solve_rows, GROUP_SIZE), tl.float32)
        tail_scaling = get_group(kernel.scaling, HEAD, TAIL)
        tail_vectors = (get_group(kernel.logits, HEAD, TAIL),)
    for axis in tl.static_range(TILING.packed_dim):
        factors = problem.reference_coordinates[axis] * kernel.score_factor
        head_vectors += (get_group(factors, 0, HEAD),)
        if TAIL > 0:
            tail_vectors += (get_group(factors, HEAD, TAIL),)

    for start in range(0, problem.point_count, TILING.solve_rows):
        rows = start + tl.arange(0, TILING.solve_rows)[None, :, None]
        head = head_vectors[0]
        if TAIL > 0:
            tail = tail_vectors[0]
        for axis in tl.static_range(TILING.packed_dim):
            coordinates = load_target_coordinate(problem, rows, axis)
            head = tl.fma(coordinates, head_vectors[axis + 1], head)
            if TAIL > 0:
                tail = tl.fma(coordinates, tail_vectors[axis + 1], tail)
        maxima = tl.max(head, 0)
        if TAIL > 0:
            maxima = tl.maximum(maxima, tl.max(tail, 0))
        maxima = tl.max(maxima, 1)[None, :, None]
        head = tl.exp2(head - maxima)
        row_sums = tl.sum(head * head_scaling, 0)
        if TAIL > 0:
            tail = tl.exp2(tail - maxima)
            row_sums += tl.sum(tail * tail_scaling, 0)
        row_scaling = load_target_weights(problem, rows) / tl.sum(row_sums, 1)[None, :, None]
        if AXIS is not None:
            row_scaling *= load_target_coordinate(problem, rows, AXIS)
        head_totals += head * row_scaling
        if TAIL > 0:
            tail_totals += tail * row_scaling

    totals = sum_group(head_totals, 0, TILING.size)
    if TAIL > 0:
        totals += sum_group(tail_totals, HEAD, TILING.size)
    return totals * kernel.scaling


@triton.jit
def compute_marginal(problem: Problem, kernel: GibbsKernel, TILING: tl.constexpr) -> tl.tensor:
    """Return the mass ``(m,)`` that each reference point receives."""
    if TILING.packed_dim > 0:
        marginal = sum_packed_plan(problem, kernel, None, TILING)
    else:
        totals = tl.zeros((TILING.size, TILING.solve_rows), kernel.logits.dtype)
        for start in range(0, problem.point_count, TILING.solve_rows):
            rows = start + tl.arange(0, TILING.solve_rows)
            tile = compute_plan_tile(problem, kernel, rows, TILING)
            totals += tile.conditional * tile.weights[None, :]
        marginal = tl.sum(totals, 1)
    return marginal
