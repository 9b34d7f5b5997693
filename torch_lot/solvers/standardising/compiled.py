"""The compiled form of :mod:`.tensors`, for one ordinary measure while it is in cache."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ...kernels.constants import (
    BULK_CENTER_OFFSET,
    BULK_FRACTION,
    BULK_WIDTH_FACTOR,
    DEGENERATE_SCALE,
    OUTLIER_MIN_RADIUS,
    ZERO_RADIUS,
)
from ..jit.elementary import sqrt
from ..jit.lanes import LANES, full, if_positive, largest, load, magnitude, maximum, store, total
from ..jit.memory import clear
from ..jit.steps import separate_step, step
from ..tiling.tiled import Tiled

RANGE = 1e30  # masses and sizes beyond it, either way, could leave float32's


class Summary(NamedTuple):
    """The numbers of a :class:`~.standardised.Standardised`."""

    mass: float
    scale: float
    variance: float
    extent: float
    ordinary: bool  # if not, it is bad, extreme or may have outliers, and the rest is void


@step
def normalise(tiled: Tiled, tiles: int) -> float:
    """Return the mass, or NaN if a weight is negative."""
    weights, mass, negative = tiled.weights, 0.0, full(tiled.weights, 0.0)
    for t in range(tiles):
        mass += total(load(weights, (t, 0, 0)))
        negative = maximum(negative, 0.0 - load(weights, (t, 0, 0)))
    for t in range(tiles):
        store(weights, (t, 0, 0), load(weights, (t, 0, 0)) / mass)
    return np.nan if largest(negative) > 0 else mass


@step
def _start_at_a_point(tiled: Tiled, tiles: int) -> None:
    """From a point that has weight, points that all coincide are at exactly zero."""
    clear(tiled.centre)
    for i in range(tiles * LANES):
        if tiled.weights[i // LANES, 0, i % LANES] > 0:
            for k in range(tiled.centre.shape[1]):
                tiled.centre[0, k] = tiled.points[i // LANES, k, i % LANES]
            return


@step
def _find_centre(tiled: Tiled, tiles: int) -> float:
    """Return a rough size. A second pass finds the first mean's rounding, large far from zero."""
    points, centre, sums = tiled.points, tiled.centre, tiled.spare
    _start_at_a_point(tiled, tiles)
    size = full(points, 0.0)
    for part in range(2):
        clear(sums)
        size = full(points, 0.0)
        for t in range(tiles):
            weights, own = load(tiled.weights, (t, 0, 0)), full(points, 0.0)
            for k in range(centre.shape[1]):
                term = (load(points, (t, k, 0)) - centre[0, k]) * weights
                store(sums, (k, 0), load(sums, (k, 0)) + term)
                own += magnitude(term)
            size += own
        for k in range(centre.shape[1]):
            centre[part, k] += total(load(sums, (k, 0)))
    return total(size) if total(size) != 0 else 1.0


@step
def measure(tiled: Tiled, tiles: int, factor: float, moving: bool) -> float:
    """Take the centre off and multiply by a factor; store the radii, and return their mean.

    The points themselves change only if they are ``moving``.
    """
    points, centre, mean = tiled.points, tiled.centre, 0.0
    for t in range(tiles):
        squares = full(points, 0.0)
        for k in range(centre.shape[1]):
            x = (load(points, (t, k, 0)) - centre[0, k] - centre[1, k]) * factor
            squares += x * x
            if moving:
                store(points, (t, k, 0), x)
        store(tiled.radii, (t, 0), sqrt(squares))
        mean += total(load(tiled.radii, (t, 0)) * load(tiled.weights, (t, 0, 0)))
    return mean


@step
def may_have_outliers(tiled: Tiled, tiles: int, extent: float) -> bool:
    """The test of :func:`.outliers.suspects`."""
    limit, beyond = BULK_CENTER_OFFSET + BULK_WIDTH_FACTOR * extent, 0.0
    for t in range(tiles if extent > OUTLIER_MIN_RADIUS else 0):
        weights = load(tiled.weights, (t, 0, 0))
        beyond += total(if_positive(load(tiled.radii, (t, 0)) - limit, weights))
    return extent > OUTLIER_MIN_RADIUS and beyond < 1.001 - BULK_FRACTION


@separate_step
def standardise(tiled: Tiled, tiles: int, already: bool) -> Summary:
    """Put a measure in standard units, unless it is in them ``already``, and sum it up."""
    mass = scale = size = 1.0
    if already:
        clear(tiled.centre)
    else:
        mass, size = normalise(tiled, tiles), _find_centre(tiled, tiles)
        # Dividing by a rough size first keeps the squares in range, in any units.
        mean = measure(tiled, tiles, 1 / size, already)
        scale = size * (mean if mean != 0 else DEGENERATE_SCALE)
    measure(tiled, tiles, 1 / scale, not already)
    variance, furthest = 0.0, full(tiled.radii, 0.0)
    for t in range(tiles):
        radii, weights = load(tiled.radii, (t, 0)), load(tiled.weights, (t, 0, 0))
        variance += total(radii * weights * radii)
        furthest = maximum(furthest, if_positive(weights, radii))
    extent = np.float64(largest(furthest))
    in_range = 1 / RANGE < mass < RANGE and 1 / RANGE < scale < RANGE and variance < RANGE
    ordinary = already or (in_range and not may_have_outliers(tiled, tiles, extent))
    return Summary(mass, scale, variance, extent, ordinary)


@step
def find_lean(tiled: Tiled, tiles: int, lean: ndarray) -> None:
    """The mean direction ``(d,)`` of the points, by which the centre moves the scale."""
    sums = tiled.spare
    clear(sums)
    for t in range(tiles):
        radii = load(tiled.radii, (t, 0))
        factors = if_positive(radii - ZERO_RADIUS, load(tiled.weights, (t, 0, 0)) / radii)
        for k in range(len(lean)):
            store(sums, (k, 0), load(sums, (k, 0)) + load(tiled.points, (t, k, 0)) * factors)
    for k in range(len(lean)):
        lean[k] = total(load(sums, (k, 0)))


@step
def pull_back_points(
    tiled: Tiled, t: int, lean: ndarray, stretch: float, factor: float, gradient: ndarray
) -> None:
    """:meth:`.Standardised.pull_back_points` on one tile's gradient, and then times a factor."""
    radii, pull = load(tiled.radii, (t, 0)), load(tiled.weights, (t, 0, 0)) * stretch
    outwards = if_positive(radii - ZERO_RADIUS, pull / radii)
    for k in range(len(lean)):
        own = load(gradient, (k, 0)) + load(tiled.points, (t, k, 0)) * outwards - pull * lean[k]
        store(gradient, (k, 0), own * factor)


@step
def widening(tiled: Tiled, t: int, lean: ndarray) -> Any:
    """How weight at each of a tile's points moves the log of the scale, up to a constant."""
    radii = load(tiled.radii, (t, 0))
    change = if_positive(radii - ZERO_RADIUS, radii)
    for k in range(len(lean)):
        change -= load(tiled.points, (t, k, 0)) * lean[k]
    return change
