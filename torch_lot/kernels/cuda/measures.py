"""Locate and load the measures of a batch, and the numerical helpers that all kernels use.

A Triton function cannot return None in a tuple, so a field that is absent is the empty tuple.
"""

import zlib
from pathlib import Path
from typing import NamedTuple

import triton
import triton.language as tl

from .. import constants
from .arguments import BatchArguments, PassSettings, Shape

# Triton's cache key omits module attributes, such as `constants.TINY`, but includes a constexpr.
CONSTANTS_CHECKSUM = tl.constexpr(zlib.crc32(Path(constants.__file__).read_bytes()))


class Measure(NamedTuple):
    """One target or reference in global memory."""

    points: tl.tensor
    weights: tl.tensor  # absent from a matrix of results
    count: tl.tensor
    dim: tl.tensor
    point_stride: tl.tensor
    column_stride: tl.tensor
    start: tl.tensor  # the index of its first point among all targets' or all references' points


@triton.jit
def get_target(batch: BatchArguments, shape: Shape, row: tl.tensor) -> Measure:
    """Locate target ``row``, an int64 scalar."""
    tl.static_assert(CONSTANTS_CHECKSUM >= 0)
    if batch.offsets is None:
        start = row * shape.point_count
        count = shape.point_count
        points = batch.points + row * shape.row_stride
    else:
        start = tl.load(batch.offsets + row)
        count = (tl.load(batch.offsets + row + 1) - start).to(tl.int32)
        points = batch.points + start * shape.point_stride
    weights = batch.weights + start
    return Measure(
        points, weights, count, shape.dim, shape.point_stride, shape.column_stride, start
    )


@triton.jit
def get_matrix(matrices: tl.tensor, shape: Shape, index: tl.tensor) -> Measure:
    """Locate matrix ``index`` of a contiguous ``(..., m, d)`` tensor."""
    start = index * shape.reference_size
    points = matrices + start * shape.dim
    return Measure(points, (), shape.reference_size, shape.dim, shape.dim, 1, start)


@triton.jit
def get_reference(batch: BatchArguments, shape: Shape, index: tl.tensor) -> Measure:
    """Locate reference ``index``, an int64 scalar."""
    matrix = get_matrix(batch.reference_points, shape, index)
    weights = batch.reference_weights + matrix.start
    return Measure(matrix.points, weights, matrix.count, shape.dim, shape.dim, 1, matrix.start)


@triton.jit
def locate_points(measure: Measure, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the pointers to ``[rows, columns]``, which broadcast, and which of them exist."""
    pointers = measure.points + (rows * measure.point_stride + columns * measure.column_stride)
    return pointers, (rows < measure.count) & (columns < measure.dim)


@triton.jit
def load_points(
    measure: Measure, rows: tl.tensor, columns: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Load the coordinates ``[rows, columns]``, which broadcast. Padding is 0."""
    pointers, mask = locate_points(measure, rows, columns)
    return tl.load(pointers, mask, 0.0).to(DTYPE)


@triton.jit
def load_weights(measure: Measure, rows: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Load weights as they were given. Padding is 0."""
    return tl.load(measure.weights + rows, rows < measure.count, 0.0).to(DTYPE)


@triton.jit
def fill_points(measure: Measure, value: tl.tensor, TILING: tl.constexpr) -> None:
    """Set every coordinate of a matrix to ``value``."""
    for start in range(0, measure.count, TILING.rows):
        for first_column in range(0, measure.dim, TILING.columns):
            rows = start + tl.arange(0, TILING.rows)
            columns = first_column + tl.arange(0, TILING.columns)
            pointers, mask = locate_points(measure, rows[:, None], columns[None, :])
            tl.store(pointers, value, mask)


@triton.jit
def load_blur(batch: BatchArguments, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return epsilon, and the derivative of its logarithm with respect to the blur's parameter.

    Epsilon is NaN for a blur outside ``BLUR_RANGE``, which fails every row.
    """
    blur = tl.load(batch.blur_base).to(DTYPE)
    if batch.blur_change is None:
        derivative = 2 / blur
        is_valid = (blur >= 0.999 * constants.BLUR_RANGE[0]) & (blur <= constants.BLUR_RANGE[1])
    else:
        learned = blur * tl.exp(constants.BLUR_CHANGE_RATE * tl.load(batch.blur_change).to(DTYPE))
        blur = tl.minimum(tl.maximum(learned, constants.BLUR_RANGE[0]), constants.BLUR_RANGE[1])
        derivative = (blur == learned).to(DTYPE) * (2 * constants.BLUR_CHANGE_RATE)
        is_valid = learned >= 0
    return tl.where(is_valid, blur * blur, float("nan")), derivative


@triton.jit
def compute_feature_scales(
    batch: BatchArguments, settings: PassSettings, reference_weights: tl.tensor
) -> tl.tensor:
    """Return the factors ``(m,)`` from maps to values, given normalized reference weights."""
    return tl.where(
        settings.scale_features, tl.sqrt(reference_weights / batch.reference_count), 1.0
    )


@triton.jit
def divide_or_zero(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Divide, with a result of 0 where ``denominator`` is 0."""
    return tl.where(denominator == 0, 0.0, numerator / tl.where(denominator == 0, 1.0, denominator))


@triton.jit
def multiply_matrices(left: tl.tensor, right: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Return ``left @ right + accumulator``: to 21 bits in float32, or exactly in float64.

    Scores are divided by epsilon, so one TF32 product would be too coarse.
    """
    if left.dtype == tl.float64:
        result = tl.dot(left, right, accumulator, input_precision="ieee", out_dtype=tl.float64)
    else:
        result = tl.dot(left, right, accumulator, input_precision="tf32x3")
    return result


@triton.jit
def multiply_for_output(left: tl.tensor, right: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Likewise, but to 16 bits in float32, for a result whose error nothing amplifies.

    Three bfloat16 products take half the time and shared memory of three TF32 ones. A product
    with a vector needs no tensor cores.
    """
    if left.dtype == tl.float64:
        result = multiply_matrices(left, right, accumulator)
    elif right.shape[1] == 1:
        result = accumulator + tl.sum(tl.trans(left) * right, 0)[:, None]
    elif left.shape[0] == 1:
        result = accumulator + tl.sum(left * tl.trans(right), 1)[None, :]
    else:
        left_high, right_high = left.to(tl.bfloat16), right.to(tl.bfloat16)
        left_low = (left - left_high.to(tl.float32)).to(tl.bfloat16)
        right_low = (right - right_high.to(tl.float32)).to(tl.bfloat16)
        result = tl.dot(left_low, right_high, accumulator, input_precision="ieee")
        result = tl.dot(left_high, right_low, result, input_precision="ieee")
        result = tl.dot(left_high, right_high, result, input_precision="ieee")
    return result
