"""Standardize any measure in float64: exclude outliers from its units, and compress far points.

The rules are those of ``solvers/standardising``, which sorts the radii. Here a sort would need
global memory, so quantiles and gaps come from histograms in registers.
"""

import triton
import triton.language as tl

from .. import constants
from .measures import Measure, load_weights
from .standardization import (
    Center,
    Compression,
    Inliers,
    StandardizedMeasure,
    Statistics,
    compute_center,
    compute_radii,
    compute_statistics,
    get_max_bulk_radius,
)

DIGIT_BITS = tl.constexpr(6)  # of a radius's bit pattern, resolved in each pass
BIN_COUNT = tl.constexpr(64)
IGNORED_BITS = tl.constexpr(27)  # the quantile is rounded up by at most 2 ** -25 of itself
BIN_WIDTH = tl.constexpr(8)  # in log2 radius; less than any gap that is compressed


@triton.jit
def find_bulk_radius(
    measure: Measure, center: Center, mass: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return the radius that holds ``BULK_FRACTION`` of the mass, by radix selection.

    Non-negative floats are ordered as their bit patterns are.
    """
    one = tl.full((), 1, tl.int64)
    prefix = tl.zeros((), tl.int64)
    for shift in range(63 - DIGIT_BITS, IGNORED_BITS - 1, -DIGIT_BITS):
        bounds = prefix + (tl.arange(0, BIN_COUNT) * (one << shift) + ((one << shift) - 1))
        masses = tl.zeros((BIN_COUNT,), tl.float64)
        for start in range(0, measure.count, TILING.scan_rows):
            rows = start + tl.arange(0, TILING.scan_rows)
            patterns = compute_radii(measure, center, (), rows, TILING).to(tl.int64, bitcast=True)
            weights = load_weights(measure, rows, tl.float64)
            masses += tl.sum(
                tl.where(patterns[:, None] <= bounds[None, :], weights[:, None], 0.0), 0
            )
        is_below = masses < (constants.BULK_FRACTION - 1e-6) * mass
        prefix += tl.sum(is_below.to(tl.int64)) * (one << shift)
    bound = tl.where(prefix == 0, prefix, prefix + (one << IGNORED_BITS) - 1)
    return bound.to(tl.float64, bitcast=True)


@triton.jit
def find_radius_gaps(
    measure: Measure, center: Center, scale: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the thresholds and factors ``(BIN_COUNT,)`` of a :class:`Compression`."""
    bins = tl.arange(0, BIN_COUNT)
    minima = tl.full((BIN_COUNT,), float("inf"), tl.float64)
    maxima = tl.zeros((BIN_COUNT,), tl.float64)
    for start in range(0, measure.count, TILING.scan_rows):
        rows = start + tl.arange(0, TILING.scan_rows)
        radii = compute_radii(measure, center, (), rows, TILING) / scale
        has_weight = load_weights(measure, rows, tl.float64) > 0
        logarithms = tl.log2(tl.where(has_weight, tl.maximum(radii, 1.0), 1.0))[:, None]
        is_in_bin = (logarithms / BIN_WIDTH).to(tl.int32) == bins[None, :]
        minima = tl.minimum(minima, tl.min(tl.where(is_in_bin, logarithms, float("inf")), 0))
        maxima = tl.maximum(maxima, tl.max(tl.where(is_in_bin, logarithms, 0.0), 0))
    previous = tl.max(tl.where(bins[None, :] < bins[:, None], maxima[None, :], 0.0), 1)
    gaps = tl.where(minima < float("inf"), minima - previous, 0.0)
    bits = tl.maximum(tl.floor(gaps - constants.MAX_RADIUS_GAP_BITS), 0.0)
    # A threshold lies inside its gap, so that no rounding moves a point across it.
    return tl.exp2(minima - 1e-3), tl.exp2(-tl.cumsum(bits, 0))


@triton.jit
def compress_far_points(
    measure: Measure, center: Center, statistics: Statistics, TILING: tl.constexpr
) -> tuple[Compression, Statistics]:
    """Return the compression, and the statistics after it.

    The variance only schedules the ascent, so it shrinks as the furthest point does.
    """
    thresholds, factors = tl.zeros((BIN_COUNT,), tl.float64), tl.full((BIN_COUNT,), 1.0, tl.float64)
    is_active = statistics.max_radius > constants.MAX_UNCOMPRESSED_RADIUS
    if is_active:
        thresholds, factors = find_radius_gaps(measure, center, statistics.scale, TILING)
    factor = tl.min(factors)
    compressed = Statistics(
        statistics.scale,
        statistics.variance * factor * factor,
        statistics.max_radius * factor,
        statistics.max_stored_radius,
    )
    return Compression(thresholds, factors, is_active), compressed


@triton.jit
def standardize_in_float64(
    measure: Measure, includes_zero_weights: tl.tensor, TILING: tl.constexpr
) -> tuple[StandardizedMeasure, tl.tensor]:
    """Return the standardized measure, and its largest radius before compression.

    Each round centers on the bulk that the last round found. The final round centers on every
    point within ``OUTLIER_RADIUS_RATIO`` times the bulk's radius.
    """
    zeros = tl.zeros((TILING.chunk_count, TILING.columns), tl.float64)
    zero = tl.zeros((), tl.float64)
    center, inliers = Center(zeros, zeros), Inliers(Center(zeros, zeros), zero + float("inf"))
    mass, inlier_mass, statistics = zero, zero, Statistics(zero, zero, zero, zero)
    round_index = 0
    while round_index <= constants.OUTLIER_TRIM_ROUNDS:
        center, inlier_mass = compute_center(measure, inliers, tl.float64, TILING)
        mass = tl.where(round_index == 0, inlier_mass, mass)
        statistics = compute_statistics(measure, center, (), mass, inlier_mass, inliers, TILING)
        max_bulk_radius = get_max_bulk_radius(statistics, includes_zero_weights)
        max_bulk_radius = tl.where(round_index == 0, max_bulk_radius, float("inf"))
        needs_trimming = (round_index < constants.OUTLIER_TRIM_ROUNDS) & (max_bulk_radius > 0)
        if needs_trimming:
            radius = find_bulk_radius(measure, center, mass, TILING)
            needs_trimming = radius <= max_bulk_radius
            if round_index == constants.OUTLIER_TRIM_ROUNDS - 1:
                # A bulk that is one point, up to float32 rounding, has no shape to preserve.
                mean = center.anchor + center.offset
                has_width = radius > 16 * constants.FLOAT32_EPSILON * tl.sqrt(tl.sum(mean * mean))
                radius = tl.where(has_width, constants.OUTLIER_RADIUS_RATIO * radius, float("inf"))
            inliers = Inliers(center, tl.where(needs_trimming, radius, float("inf")))
        round_index = tl.where(needs_trimming, round_index, constants.OUTLIER_TRIM_ROUNDS) + 1
    compression, compressed = compress_far_points(measure, center, statistics, TILING)
    side = StandardizedMeasure(
        measure, center, (), mass, inlier_mass, compressed, inliers, compression
    )
    return side, statistics.max_radius
