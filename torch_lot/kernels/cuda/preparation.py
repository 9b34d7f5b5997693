"""The launches that prepare the float32 solve, and the functions that read their results.

Program ``index`` on a grid's first axis takes reference ``index`` if that is below ``R``, and
otherwise target ``index - R``. Each measure has a header in the workspace: its mass, its number of
packed points, padding up to ``HEADER_LENGTH``, and its center's anchor and offset.
"""

import triton
import triton.language as tl

from .arguments import BatchArguments, Shape, Workspace
from .measures import (
    Measure,
    get_matrix,
    get_reference,
    get_target,
    load_points,
    load_weights,
    multiply_matrices,
)
from .standardization import (
    Center,
    compute_center,
    compute_radii,
    load_centered_points,
    sum_squares,
)

HEADER_LENGTH = tl.constexpr(16)  # a multiple of 16 keeps the centers aligned
SIZE_ARGUMENTS = ["point_count", "reference_size"]  # no kernel is specialized on these


@triton.jit
def get_header(workspace: Workspace, shape: Shape, index: tl.tensor) -> tl.tensor:
    """Return the pointer to the header of measure ``index``."""
    return workspace.headers + index * (HEADER_LENGTH + 2 * shape.dim)


@triton.jit
def get_stored_center(header: tl.tensor, dim: tl.tensor) -> Center:
    """Return the center in a header, as pointers."""
    return Center(header + HEADER_LENGTH, header + HEADER_LENGTH + dim)


@triton.jit
def get_target_radii(
    batch: BatchArguments, shape: Shape, workspace: Workspace, target: Measure
) -> tl.tensor:
    """Return the pointer to a target's radii."""
    return workspace.radii + (batch.reference_count * shape.reference_size + target.start)


@triton.jit
def get_score_matrices(
    batch: BatchArguments,
    workspace: Workspace,
    target: Measure,
    reference_index: tl.tensor,
    MATRIX_COUNT: tl.constexpr,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers to one solve's scores and, if ``MATRIX_COUNT`` is 2, its products."""
    start = target.start * batch.reference_count + reference_index * target.count
    scores = workspace.tiles + start * (MATRIX_COUNT * TILING.size)
    return scores, scores + target.count * TILING.size


@triton.jit
def store_center(
    measure: Measure, header: tl.tensor, chunk: tl.tensor, TILING: tl.constexpr
) -> tuple[Center, tl.tensor]:
    """Compute and store one chunk of a measure's center, and its mass. Return both."""
    first_column = chunk * TILING.columns
    chunk_measure = Measure(
        measure.points + first_column * measure.column_stride,
        measure.weights,
        measure.count,
        measure.dim - first_column,
        measure.point_stride,
        measure.column_stride,
        measure.start,
    )
    center, mass = compute_center(chunk_measure, (), tl.float32, TILING)
    stored = get_stored_center(header, measure.dim)
    columns = first_column + tl.arange(0, TILING.columns)[None, :]
    tl.store(stored.anchor + columns, center.anchor, columns < measure.dim)
    tl.store(stored.offset + columns, center.offset, columns < measure.dim)
    tl.store(header, mass, chunk == 0)
    return center, mass


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def center_measures(
    batch: BatchArguments,
    workspace: Workspace,
    point_count: tl.tensor,
    reference_size: tl.tensor,
    dim: tl.tensor,
    row_stride: tl.tensor,
    point_stride: tl.tensor,
    column_stride: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Store each measure's mass and center. The grid is (R + B, chunks)."""
    shape = Shape(point_count, reference_size, dim, row_stride, point_stride, column_stride)
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    header = get_header(workspace, shape, index)
    if index < batch.reference_count:
        store_center(get_reference(batch, shape, index), header, chunk, TILING)
    else:
        store_center(get_target(batch, shape, index - batch.reference_count), header, chunk, TILING)


@triton.jit
def store_radii(
    measure: Measure, center: Center, radii: tl.tensor, rows: tl.tensor, TILING: tl.constexpr
) -> None:
    """Compute and store the radii of the points ``rows``."""
    values = compute_radii(measure, center, (), rows, TILING)
    tl.store(radii + rows, values, rows < measure.count)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def compute_scores(
    batch: BatchArguments,
    workspace: Workspace,
    grad_output: tl.tensor,
    point_count: tl.tensor,
    reference_size: tl.tensor,
    dim: tl.tensor,
    row_stride: tl.tensor,
    point_stride: tl.tensor,
    column_stride: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Store the radii, the scores and, unless ``grad_output`` is None, the products with it.

    The grid is (R + B, splits, R). The splits of a target share its tiles.
    """
    shape = Shape(point_count, reference_size, dim, row_stride, point_stride, column_stride)
    index, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    reference_index, indices = tl.program_id(2).to(tl.int64), tl.arange(0, TILING.size)
    reference = get_reference(batch, shape, reference_index)
    reference_center = get_stored_center(get_header(workspace, shape, reference_index), shape.dim)
    if index < batch.reference_count:
        if (index == reference_index) & (split == 0):
            radii = workspace.radii + reference.start
            store_radii(reference, reference_center, radii, indices, TILING)
    else:
        row = index - batch.reference_count
        target = get_target(batch, shape, row)
        center = get_stored_center(get_header(workspace, shape, index), shape.dim)
        MATRIX_COUNT: tl.constexpr = 1 if grad_output is None else 2
        stored_scores, stored_products = get_score_matrices(
            batch, workspace, target, reference_index, MATRIX_COUNT, TILING
        )
        for start in range(split * TILING.rows, target.count, tl.num_programs(1) * TILING.rows):
            rows = start + tl.arange(0, TILING.rows)
            scores = tl.zeros((TILING.rows, TILING.size), tl.float32)
            products = tl.zeros((TILING.rows, TILING.size), tl.float32)
            squares = tl.zeros((TILING.rows,), tl.float32)
            for chunk in range(tl.cdiv(shape.dim, TILING.columns)):
                x = load_centered_points(target, center, rows, chunk, TILING)
                y = load_centered_points(reference, reference_center, indices, chunk, TILING)
                scores = multiply_matrices(x, tl.trans(y), scores)
                squares += sum_squares(x)
                if grad_output is not None:
                    solve_index = row * batch.reference_count + reference_index
                    matrix = get_matrix(grad_output, shape, solve_index)
                    columns = chunk * TILING.columns + tl.arange(0, TILING.columns)
                    gradients = load_points(matrix, indices[:, None], columns[None, :], tl.float32)
                    products = multiply_matrices(x, tl.trans(gradients), products)
            offsets, exists = rows[:, None] * TILING.size + indices[None, :], rows < target.count
            tl.store(stored_scores + offsets, scores, exists[:, None])
            if grad_output is not None:
                tl.store(stored_products + offsets, products, exists[:, None])
            target_radii = get_target_radii(batch, shape, workspace, target)
            tl.store(target_radii + rows, tl.sqrt(squares), exists & (reference_index == 0))


@triton.jit
def get_packed_points(workspace: Workspace, target: Measure) -> tl.tensor:
    """Return the pointer to a target's ``d + 1`` planes: the weights, then each coordinate."""
    return workspace.tiles + target.start * (target.dim + 1)


@triton.jit(do_not_specialize=[*SIZE_ARGUMENTS, "row_stride", "point_stride", "column_stride"])
def pack_points(
    batch: BatchArguments,
    workspace: Workspace,
    point_count: tl.tensor,
    reference_size: tl.tensor,
    dim: tl.tensor,
    row_stride: tl.tensor,
    point_stride: tl.tensor,
    column_stride: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Store each measure's mass, center and radii, and pack the target points that have weight.

    The grid is (R + B,). Most pixels of an image have no weight, and the ascent skips them.
    """
    shape = Shape(point_count, reference_size, dim, row_stride, point_stride, column_stride)
    index = tl.program_id(0).to(tl.int64)
    header = get_header(workspace, shape, index)
    if index < batch.reference_count:
        reference = get_reference(batch, shape, index)
        center, mass = store_center(reference, header, 0, TILING)
        radii = workspace.radii + reference.start
        store_radii(reference, center, radii, tl.arange(0, TILING.size), TILING)
    else:
        target = get_target(batch, shape, index - batch.reference_count)
        center, mass = store_center(target, header, 0, TILING)
        radii = get_target_radii(batch, shape, workspace, target)
        planes, columns = (
            get_packed_points(workspace, target),
            tl.arange(0, TILING.columns)[None, :],
        )
        packed_count = tl.zeros((), tl.int32)
        for start in range(0, target.count, TILING.scan_rows):
            rows = start + tl.arange(0, TILING.scan_rows)
            points = load_centered_points(target, center, rows, 0, TILING)
            tl.store(radii + rows, tl.sqrt(sum_squares(points)), rows < target.count)
            weights = load_weights(target, rows, tl.float32)
            has_weight = weights > 0
            destinations = planes + (packed_count + tl.cumsum(has_weight.to(tl.int32), 0) - 1)
            tl.store(destinations, weights * (1 / mass), has_weight)
            mask = has_weight[:, None] & (columns < shape.dim)
            tl.store(destinations[:, None] + (columns + 1) * target.count, points, mask)
            packed_count += tl.sum(has_weight.to(tl.int32))
        tl.store(header + 1, packed_count.to(tl.float32, bitcast=True))
