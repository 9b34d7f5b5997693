"""The compiled form of :mod:`..laplacian`. The links ``W[k, j]`` lie in tiles over ``j``.

Eliminating a point from a Laplacian leaves another, whose links only grow. Each pivot is summed
from its links, so nothing is ever subtracted, and float32 resolves the weakest link.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from ...jit.elementary import sqrt
from ...jit.lanes import LANES, full, if_positive, load, numbered, store, total
from ...jit.steps import step
from ...tiling.products import add_four_sums
from .gibbs import Gibbs

SMALLEST = 2e-19  # a factor below it is taken as zero, so that no product is a slow denormal


@step
def _flushed(values: Any) -> Any:
    return if_positive(values - SMALLEST, values)


@step
def add_links(links: ndarray, work: Gibbs, tiles: int, roots: ndarray) -> None:
    """Add those of ``k <= j``, and a few more, from a kernel that holds the shares."""
    rows = len(work.slopes)
    for start in range(0, tiles, len(roots)):
        length = min(len(roots), tiles - start)
        for t in range(length):
            factors = sqrt(load(work.weights, (start + t, 0, 0)))
            for j in range(rows):
                store(roots, (t, j, 0), _flushed(load(work.kernel, (start + t, j, 0)) * factors))
        for j in range(0, rows, 4):
            add_four_sums(links, roots, j, roots, j + 4, 0, length)


@step
def factorise(links: ndarray, size: int, ground: ndarray, pivots: ndarray) -> float:
    """Factor the Laplacian plus the diagonal ``ground`` in place; return the sum of all degrees.

    Row ``j`` becomes its links to later points, over the root of its pivot. ``pivots`` gets the
    inverses of those roots.
    """
    degrees = 0.0
    for j in range(size):
        first, given, own = j // LANES, full(links, 0.0), full(links, 0.0)
        order = numbered(links) + (first * LANES - j)  # positive beyond j
        for block in range(first, len(links)):
            row, more = load(links, (block, j, 0)), full(links, 0.0)
            given += if_positive(order, row)
            for k in range(0, j - 1, 2):
                row += load(links, (block, k, 0)) * links[first, k, j % LANES]
                more += load(links, (block, k + 1, 0)) * links[first, k + 1, j % LANES]
            if j % 2:
                row += load(links, (block, j - 1, 0)) * links[first, j - 1, j % LANES]
            row = if_positive(order, row + more)
            store(links, (block, j, 0), row)
            own, order = own + row, order + LANES
        degrees += 2 * total(given)
        pivots[j] = 1 / np.sqrt(total(own) + ground[j])
        passed = ground[j] * pivots[j]
        for block in range(first, len(links)):
            row = _flushed(load(links, (block, j, 0)) * pivots[j])
            store(links, (block, j, 0), row)
            store(ground, block * LANES, load(ground, block * LANES) + row * passed)
    return degrees


@step
def solve(links: ndarray, size: int, pivots: ndarray, weights: ndarray, values: ndarray) -> None:
    """Replace a goal ``(width,)`` with the solution whose weighted mean is zero."""
    for j in range(size):
        passed = values[j] * pivots[j]
        for block in range(j // LANES, len(links)):
            at = block * LANES
            store(values, at, load(values, at) + load(links, (block, j, 0)) * passed)
    mean = 0.0
    for j in range(size - 1, -1, -1):
        later = full(links, 0.0)
        for block in range(j // LANES, len(links)):
            later += load(links, (block, j, 0)) * load(values, block * LANES)
        values[j] = (values[j] * pivots[j] + total(later)) * pivots[j]
        mean += values[j] * weights[j]
    for j in range(size):
        values[j] -= mean
