"""Center a measure and scale it to a mean radius of 1, as ``solvers/standardising`` does.

A center or a radius is loaded if an earlier launch stored it, and is otherwise computed again from
values in registers. No launch reads global memory that it wrote, so none needs a barrier for that.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import constants
from .measures import Measure, divide_or_zero, load_points, load_weights


class Center(NamedTuple):
    """The weighted mean ``anchor + offset``. Each part is a pointer or a tile (chunks, columns).

    The anchor is the heaviest point. So points that coincide are at exactly 0, and a measure far
    from the origin loses no precision.
    """

    anchor: tl.tensor
    offset: tl.tensor


class Inliers(NamedTuple):
    """The points that count in the center and the scale: those within a radius of ``center``."""

    center: Center
    max_radius: tl.tensor  # in the data's units; infinite if every point counts


class Statistics(NamedTuple):
    """A measure's scale, and its other sizes in units of that scale."""

    scale: tl.tensor
    variance: tl.tensor
    max_radius: tl.tensor  # of the points that have weight
    max_stored_radius: tl.tensor  # of all points; infinite if any is not finite


class Compression(NamedTuple):
    """A point is multiplied by the factor of the last threshold that its radius exceeds."""

    thresholds: tl.tensor
    factors: tl.tensor
    is_active: tl.tensor


class StandardizedMeasure(NamedTuple):
    """A measure with the units that it is solved in."""

    measure: Measure
    center: Center
    stored_radii: tl.tensor  # a pointer; absent if radii are computed
    mass: tl.tensor  # NaN if a weight is negative
    inlier_mass: tl.tensor
    statistics: Statistics
    inliers: Any  # Inliers; absent in float32, which takes no measure that may have outliers
    compression: Any  # Compression; likewise


@triton.jit
def get_chunk(
    vector: tl.tensor, chunk: tl.tensor, dim: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return one chunk ``(columns,)`` of a vector, given as a pointer or as a tile."""
    if vector.dtype.is_ptr():
        columns = chunk * TILING.columns + tl.arange(0, TILING.columns)
        values = tl.load(vector + columns, columns < dim, 0.0)
    elif TILING.chunk_count == 1:
        values = tl.sum(vector, 0)
    else:
        values = tl.sum(
            tl.where(tl.arange(0, TILING.chunk_count)[:, None] == chunk, vector, 0.0), 0
        )
    return values


@triton.jit
def add_to_chunk(vector: tl.tensor, chunk: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Add ``values`` ``(columns,)`` to one chunk of a tile ``(chunks, columns)``."""
    return vector + tl.where(tl.arange(0, vector.shape[0])[:, None] == chunk, values[None, :], 0.0)


@triton.jit
def load_centered_points(
    measure: Measure, center: Center, rows: tl.tensor, chunk: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Load one chunk ``(rows, columns)`` of the points minus their center. Padding is 0."""
    columns = chunk * TILING.columns + tl.arange(0, TILING.columns)
    if center.anchor.dtype == tl.float64:  # the sum is precise enough for float32 input
        points = load_points(measure, rows[:, None], columns[None, :], tl.float64)
        points -= get_chunk(center.anchor + center.offset, chunk, measure.dim, TILING)[None, :]
    else:
        points = load_points(measure, rows[:, None], columns[None, :], tl.float32)
        points -= get_chunk(center.anchor, chunk, measure.dim, TILING)[None, :]
        points -= get_chunk(center.offset, chunk, measure.dim, TILING)[None, :]
    return tl.where((rows < measure.count)[:, None], points, 0.0)


@triton.jit
def load_standardized_points(
    side: StandardizedMeasure, rows: tl.tensor, chunk: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Load one chunk ``(rows, columns)`` of the points in standardized units, uncompressed."""
    points = load_centered_points(side.measure, side.center, rows, chunk, TILING)
    return points * (1 / side.statistics.scale)


@triton.jit
def sum_squares(points: tl.tensor) -> tl.tensor:
    """Return the squared norms of a tile's rows. In float32, only a row of zeros gives 0.

    Otherwise points that are too close for float32 would seem to coincide.
    """
    squares = points * points
    if points.dtype == tl.float32:
        squares = tl.maximum(squares, tl.minimum(tl.abs(points), 1e-36))
    return tl.sum(squares, 1)


@triton.jit
def compute_radii(
    measure: Measure,
    center: Center,
    stored_radii: tl.tensor,
    rows: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Return the distances ``(rows,)`` from ``center``, in the data's units. Padding is 0."""
    if isinstance(stored_radii, tl.tensor):
        radii = tl.load(stored_radii + rows, rows < measure.count, 0.0)
    else:
        DTYPE: tl.constexpr = tl.float64 if center.anchor.dtype == tl.float64 else tl.float32
        squares = tl.zeros(rows.shape, DTYPE)
        for chunk in range(tl.cdiv(measure.dim, TILING.columns)):
            points = load_centered_points(measure, center, rows, chunk, TILING)
            squares += sum_squares(points)
        radii = tl.sqrt(squares)
    return radii


@triton.jit
def compute_standardized_radii(
    side: StandardizedMeasure, rows: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return the radii ``(rows,)`` in standardized units, or 0 if below ``ZERO_RADIUS``."""
    radii = compute_radii(side.measure, side.center, side.stored_radii, rows, TILING)
    radii *= 1 / side.statistics.scale
    return tl.where(radii > constants.ZERO_RADIUS, radii, 0.0)


@triton.jit
def find_inliers(
    measure: Measure, inliers: Inliers, rows: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return 1 for the points ``(rows,)`` that count in the center and the scale, else 0."""
    is_inlier = tl.full(rows.shape, 1.0, tl.float32)
    if len(inliers) > 0:  # noqa: SIM102 (the outer condition is evaluated at compile time)
        if inliers.max_radius < float("inf"):
            radii = compute_radii(measure, inliers.center, (), rows, TILING)
            is_inlier = (radii <= inliers.max_radius).to(tl.float32)
    return is_inlier


@triton.jit
def load_normalized_weights(side: StandardizedMeasure, rows: tl.tensor) -> tl.tensor:
    """Load weights ``(rows,)`` that sum to 1 over the measure."""
    return load_weights(side.measure, rows, side.mass.dtype) * (1 / side.mass)


@triton.jit
def load_inlier_weights(
    side: StandardizedMeasure, rows: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Load the weights ``(rows,)`` that the center and the scale are averaged with."""
    weights = load_weights(side.measure, rows, side.mass.dtype) * (1 / side.inlier_mass)
    return weights * find_inliers(side.measure, side.inliers, rows, TILING)


@triton.jit
def compute_compression_factors(compression: Compression, radii: tl.tensor) -> tl.tensor:
    """Return the powers of two ``(rows,)`` that multiply points of these standardized radii."""
    factors = tl.full(radii.shape, 1.0, radii.dtype)
    if len(compression) > 0:  # noqa: SIM102 (evaluated at compile time)
        if compression.is_active:
            is_beyond = radii[:, None] > compression.thresholds[None, :]
            factors = tl.min(tl.where(is_beyond, compression.factors[None, :], 1.0), 1)
    return factors


@triton.jit
def compute_center(
    measure: Measure, inliers: Inliers, DTYPE: tl.constexpr, TILING: tl.constexpr
) -> tuple[Center, tl.tensor]:
    """Return the inliers' center, as tiles, and their mass: NaN if a weight is negative."""
    masses = tl.zeros((TILING.scan_rows,), DTYPE)
    max_weights = tl.zeros((TILING.scan_rows,), DTYPE)
    max_rows = tl.zeros((TILING.scan_rows,), tl.int32)
    for start in range(0, measure.count, TILING.scan_rows):
        rows = start + tl.arange(0, TILING.scan_rows)
        weights = load_weights(measure, rows, DTYPE) * find_inliers(measure, inliers, rows, TILING)
        masses += tl.where(weights < 0, float("nan"), weights)
        max_rows = tl.where(weights > max_weights, rows, max_rows)
        max_weights = tl.where(weights > max_weights, weights, max_weights)
    mass = tl.sum(masses)
    anchor_row = tl.max(tl.where(max_weights == tl.max(max_weights), max_rows, 0))

    chunks = tl.arange(0, TILING.chunk_count)[:, None]
    columns = chunks * TILING.columns + tl.arange(0, TILING.columns)[None, :]
    anchor = load_points(measure, anchor_row, columns, DTYPE)
    zeros = tl.zeros_like(anchor)
    offset = zeros
    for start in range(0, measure.count, TILING.scan_rows):
        rows = start + tl.arange(0, TILING.scan_rows)
        weights = load_weights(measure, rows, DTYPE) * divide_or_zero(1.0, mass)
        weights *= find_inliers(measure, inliers, rows, TILING)
        for chunk in range(tl.cdiv(measure.dim, TILING.columns) if TILING.chunk_count > 1 else 1):
            points = load_centered_points(measure, Center(anchor, zeros), rows, chunk, TILING)
            offset = add_to_chunk(offset, chunk, tl.sum(points * weights[:, None], 0))
    return Center(anchor, offset), mass


@triton.jit
def compute_statistics(
    measure: Measure,
    center: Center,
    stored_radii: tl.tensor,
    mass: tl.tensor,
    inlier_mass: tl.tensor,
    inliers: Inliers,
    TILING: tl.constexpr,
) -> Statistics:
    """Summarize the radii. The scale is the inliers' mean radius."""
    zeros = tl.zeros((TILING.scan_rows,), mass.dtype)
    means, squares, max_radii, max_stored_radii = zeros, zeros, zeros, zeros
    for start in range(0, measure.count, TILING.scan_rows):
        rows = start + tl.arange(0, TILING.scan_rows)
        radii = compute_radii(measure, center, stored_radii, rows, TILING)
        weights = load_weights(measure, rows, mass.dtype)
        is_inlier = find_inliers(measure, inliers, rows, TILING)
        means += weights * divide_or_zero(1.0, inlier_mass) * is_inlier * radii
        squares += weights * divide_or_zero(1.0, mass) * radii * radii
        max_radii = tl.maximum(max_radii, tl.where(weights > 0, radii, 0.0))
        max_stored_radii = tl.maximum(max_stored_radii, tl.where(radii >= 0, radii, float("inf")))
    max_radius = tl.max(max_radii)
    scale = tl.where(max_radius == 0, constants.DEGENERATE_SCALE, tl.sum(means))
    variance = tl.sum(squares) / scale / scale
    return Statistics(scale, variance, max_radius / scale, tl.max(max_stored_radii) / scale)


@triton.jit
def get_max_bulk_radius(statistics: Statistics, includes_zero_weights: tl.tensor) -> tl.tensor:
    """Return the radius that holds the bulk of any measure with outliers, or 0 if it has none.

    It is in the data's units. With ``includes_zero_weights`` a point without weight can be an
    outlier.
    """
    radius = tl.where(includes_zero_weights, statistics.max_stored_radius, statistics.max_radius)
    bulk_radius = constants.BULK_CENTER_OFFSET + constants.BULK_WIDTH_FACTOR * radius
    is_possible = (radius > constants.OUTLIER_MIN_RADIUS) & (radius < float("inf"))
    return tl.where(is_possible, bulk_radius * statistics.scale, 0.0)
