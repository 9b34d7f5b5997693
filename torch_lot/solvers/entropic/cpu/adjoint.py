"""The compiled form of :mod:`..adjoint`, which explains the method and its letters.

These steps act on whatever tiles are on a desk: a whole row, or one panel of a streamed one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ....kernels.constants import (
    EDGE_ERROR_FACTOR,
    MARGINAL_ROUNDING_FACTOR,
    NEGLIGIBLE_WEIGHT_FACTOR,
)
from ...jit.elementary import log
from ...jit.lanes import LANES, full, if_positive, is_double, load, store, total
from ...jit.memory import Heap, blank, clear, runs, tile_array
from ...jit.steps import step
from ...tiling.products import LONG_PANEL, add_sums, four_products
from ..laplacian import RIDGE
from ..tiles import PAIRED_FLOOR
from .gibbs import Gibbs, multiply, received
from .links import add_links, factorise, solve

RIDGES, PAIRED_FLOORS = tuple(RIDGE.values()), tuple(PAIRED_FLOOR.values())  # float32's first
# The rows of `vectors`. Those before the offset are sums over the target.
VECTORS = 8
MARGINAL, IMBALANCE, OFFSET, MULTIPLIER, WHOLE, GROUND, PIVOT, STEP = range(VECTORS)

Gauge = tuple[bool, ndarray]  # whether weak links matter, and the probe (m,)


class Arcs(NamedTuple):
    """One thread's memory for the backward pass."""

    slopes: ndarray  # (rows, d): G_j
    excess: ndarray  # (tiles, rows, LANES): p_ij z_ij, then p_ij (z_ij - z_i)
    turned: ndarray  # (2, d, rows), with d rounded up: G and the reference, transposed
    roots: ndarray  # (LONG_PANEL, rows, LANES)
    links: ndarray  # (width / LANES, rows, LANES)
    vectors: ndarray  # (VECTORS, width)
    sums: ndarray  # (width / LANES, 1, LANES)
    by_reference: ndarray  # (width / LANES, d, LANES)


@step
def allocate_arcs(heap: Heap, work: Gibbs) -> Arcs:
    """The excess takes the place of the scores, if those are kept."""
    dtype, (rows, dim), blocks = work.slopes.dtype, work.slopes.shape, len(work.sums)
    slopes, turned = (
        blank(heap, dtype, (rows, dim)),
        blank(heap, dtype, (2, runs(dim, 4) * 4, rows)),
    )
    clear(slopes)
    clear(turned)
    return Arcs(
        slopes,
        work.scores if len(work.scores) else tile_array(heap, dtype, len(work.kernel), rows),
        turned,
        tile_array(heap, dtype, LONG_PANEL, rows),
        tile_array(heap, dtype, blocks, rows),
        blank(heap, dtype, (VECTORS, blocks * LANES)),
        blank(heap, dtype, (blocks, 1, LANES)),
        tile_array(heap, dtype, blocks, dim),
    )


@step
def turn(rows: ndarray, out: ndarray) -> None:
    """Transpose."""
    for start in range(0, len(rows), 4):
        for k in range(rows.shape[1]):
            for j in range(start, start + 4):
                out[k, j] = rows[j, k]


@step
def take_slope(arcs: Arcs, slope: ndarray, weights: ndarray) -> None:
    """Set ``G`` from the gradient ``(m, d)`` at the map, and the reference's weights."""
    for j in range(len(slope)):
        factor = slope.dtype.type(1 / weights[j] if weights[j] > 0 else 0)
        for k in range(arcs.slopes.shape[1]):
            arcs.slopes[j, k] = slope[j, k] * factor
    turn(arcs.slopes, arcs.turned[0])


@step
def value_arcs(work: Gibbs, arcs: Arcs, tiles: int) -> None:
    """Turn the kernel into the shares, and fill the excess with ``p_ij <G_j, x_i>``."""
    kernel, floor = work.kernel, PAIRED_FLOORS[int(is_double(work.kernel))]
    multiply(arcs.excess, arcs.slopes, work.points, tiles)
    for t in range(tiles):
        factors = 1 / received(work, t)
        for j in range(len(arcs.slopes)):
            shares = load(kernel, (t, j, 0)) * work.scaling[j] * factors
            shares = if_positive(shares - floor, shares)
            store(kernel, (t, j, 0), shares)
            store(arcs.excess, (t, j, 0), load(arcs.excess, (t, j, 0)) * shares)


@step
def add_totals_of(values: ndarray, work: Gibbs, arcs: Arcs, tiles: int, out: ndarray) -> None:
    """Add ``sum_i a_i values_ij`` to a vector."""
    clear(arcs.sums)
    add_sums(arcs.sums, values, len(arcs.slopes), work.weights, 1, tiles)
    for block in range(len(arcs.sums)):
        store(out, block * LANES, load(out, block * LANES) + load(arcs.sums, (block, 0, 0)))


@step
def centre(work: Gibbs, arcs: Arcs, tiles: int, offsets: ndarray) -> None:
    """Take an offset off each reference point's arcs, then each target point's mean off its own."""
    shares, excess = work.kernel, arcs.excess
    for t in range(tiles):
        mean = more = full(shares, 0.0)
        for j in range(len(arcs.slopes)):
            own = load(excess, (t, j, 0)) - load(shares, (t, j, 0)) * offsets[j]
            store(excess, (t, j, 0), own)
            mean, more = more, mean + own  # two sums in turn, so that neither waits
        mean += more
        for j in range(len(arcs.slopes)):
            store(excess, (t, j, 0), load(excess, (t, j, 0)) - load(shares, (t, j, 0)) * mean)


@step
def add_system(work: Gibbs, arcs: Arcs, tiles: int) -> None:
    """Centre the excess, and add to the imbalance and the links."""
    centre(work, arcs, tiles, arcs.vectors[OFFSET])
    add_totals_of(arcs.excess, work, arcs, tiles, arcs.vectors[IMBALANCE])
    add_links(arcs.links, work, tiles, arcs.roots)


@step
def balance(
    links: ndarray, vectors: ndarray, weights: ndarray, size: int, gauge: Gauge, slack: float
) -> float:
    """Find the multipliers; return their doubt. Unbalanced transport has a ``slack``."""
    (weak_links, pattern), rounding, residual = gauge, np.finfo(links.dtype).eps, 0.0
    for j in range(len(weights)):
        ridge = weights[j] * RIDGES[int(is_double(links))]
        ridge += slack * (vectors[MARGINAL, j] + (1 + slack) * weights[j])
        vectors[GROUND, j], vectors[MULTIPLIER, j] = ridge + (ridge == 0), vectors[IMBALANCE, j]
        residual += abs(weights[j] - vectors[MARGINAL, j])
    degrees = factorise(links, size, vectors[GROUND], vectors[PIVOT])
    doubt = (
        EDGE_ERROR_FACTOR
        * (residual + MARGINAL_ROUNDING_FACTOR * rounding)
        / (degrees + slack * (2 + slack))
    )
    least = (
        NEGLIGIBLE_WEIGHT_FACTOR / size if slack else 0.0
    )  # points that are out of reach need not settle
    for goal in range(3 if weak_links else 1):
        values = vectors[STEP if goal else MULTIPLIER]
        for j in range(size if goal else 0):
            values[j] = weights[j] - vectors[MARGINAL, j] if goal == 1 else pattern[j]
        solve(links, size, vectors[PIVOT], weights, values)
        for j in range(size if goal else 0):
            doubt = max(doubt, abs(values[j]) * (weights[j] > least))
    for j in range(size):
        vectors[WHOLE, j] = vectors[OFFSET, j] + vectors[MULTIPLIER, j]
    return doubt if size > 1 else 0.0


@step
def weigh_excess(work: Gibbs, arcs: Arcs, tiles: int, coldness: float) -> float:
    """Make the excess the gradient by ``<x_i, y_j>``; return that by the log of epsilon."""
    warmth = 0.0
    for t in range(tiles):
        weights, own = load(work.weights, (t, 0, 0)), full(work.weights, 0.0)
        factors = weights * coldness
        for j in range(len(arcs.slopes)):
            excess = load(arcs.excess, (t, j, 0))
            own += excess * log(load(work.kernel, (t, j, 0)))
            store(arcs.excess, (t, j, 0), excess * factors)
        warmth -= total(own * weights)
    return warmth


@step
def by_points(work: Gibbs, arcs: Arcs, t: int, out: ndarray) -> None:
    """One tile's gradient by its standard points: as the map's values, and by way of the plan."""
    weights = load(work.weights, (t, 0, 0))
    for k in range(0, arcs.turned.shape[1], 4):
        s0, s1, s2, s3 = four_products(arcs.turned[1], k, arcs.excess[t])
        store(out, (k, 0), s0)
        store(out, (k + 1, 0), s1)
        store(out, (k + 2, 0), s2)
        store(out, (k + 3, 0), s3)
        s0, s1, s2, s3 = four_products(arcs.turned[0], k, work.kernel[t])
        store(out, (k, 0), load(out, (k, 0)) + s0 * weights)
        store(out, (k + 1, 0), load(out, (k + 1, 0)) + s1 * weights)
        store(out, (k + 2, 0), load(out, (k + 2, 0)) + s2 * weights)
        store(out, (k + 3, 0), load(out, (k + 3, 0)) + s3 * weights)


@step
def by_weights(work: Gibbs, arcs: Arcs, t: int) -> Any:
    """One tile's ``z_i``, from any multiple of its shares."""
    kernel, offsets = work.kernel, arcs.vectors[WHOLE]
    values = mass = full(kernel, 0.0)
    for j in range(0, len(arcs.slopes), 4):
        s0, s1, s2, s3 = four_products(arcs.slopes, j, work.points[t])
        p0, p1 = load(kernel, (t, j, 0)), load(kernel, (t, j + 1, 0))
        p2, p3 = load(kernel, (t, j + 2, 0)), load(kernel, (t, j + 3, 0))
        low = p0 * (s0 - offsets[j]) + p1 * (s1 - offsets[j + 1])
        values += low + (p2 * (s2 - offsets[j + 2]) + p3 * (s3 - offsets[j + 3]))
        mass += (p0 + p1) + (p2 + p3)
    return values / mass
