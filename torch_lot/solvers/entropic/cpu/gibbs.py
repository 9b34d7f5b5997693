"""The Gibbs kernel ``K_ij = exp(<x_i, y_j> / epsilon + logits_j - max over j)`` and its products.

It lies in tiles ``(tiles, rows, LANES)``, as the target's points do, where ``rows`` is the
reference's size rounded up to a multiple of four.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ....measures.numerics import BITS, FLUSH
from ...jit.elementary import exp2
from ...jit.lanes import LANES, full, if_positive, load, maximum, store, store_totals
from ...jit.memory import Heap, blank, clear, runs, tile_array
from ...jit.steps import step
from ...tiling.products import add_sums, four_products
from .slack import Slack, flows

PANEL = 8  # tiles that are built and used together, where the kernel is not stored
LEAST_ROOT = math.exp(-FLUSH / 4)


class Gibbs(NamedTuple):
    """One thread's kernel. Vectors over the reference are padded to whole lanes."""

    points: ndarray  # (tiles, d, LANES): x_i
    weights: ndarray  # (tiles, 1, LANES): a_i
    slopes: ndarray  # (rows, d): y_j
    scores: ndarray  # (tiles, rows, LANES), or no tiles if they are not kept
    kernel: ndarray  # (tiles, rows, LANES)
    logits: ndarray  # (width,), in bits
    scaling: ndarray  # (width,): v_j
    factors: ndarray  # (tiles, 1, LANES): u_i = a_i / sum_j K_ij v_j
    running: ndarray  # (rows, LANES): the sums before their lanes are added
    sums: ndarray  # (width / LANES, 1, LANES): sum_i K_ij u_i


@step
def allocate_gibbs(
    heap: Heap, points: ndarray, weights: ndarray, size: int, dim: int, kept: bool
) -> Gibbs:
    """For the tiles of a target, and a reference of ``size`` points."""
    dtype, tiles, rows, blocks = weights.dtype, len(weights), runs(size, 4) * 4, runs(size, LANES)
    slopes = blank(heap, dtype, (rows, dim))
    running, sums = blank(heap, dtype, (rows, LANES)), blank(heap, dtype, (blocks, 1, LANES))
    clear(slopes)
    clear(sums)
    return Gibbs(
        points,
        weights,
        slopes,
        tile_array(heap, dtype, tiles * kept, rows),
        tile_array(heap, dtype, tiles, rows),
        blank(heap, dtype, (blocks * LANES,)),
        blank(heap, dtype, (blocks * LANES,)),
        blank(heap, dtype, (tiles, 1, LANES)),
        running,
        sums,
    )


@step
def multiply(out: ndarray, factors: ndarray, points: ndarray, tiles: int) -> None:
    """Fill tiles with the products of some rows ``(rows, d)`` and the target's points."""
    for t in range(tiles):
        for j in range(0, len(factors), 4):
            s0, s1, s2, s3 = four_products(factors, j, points[t])
            store(out, (t, j, 0), s0)
            store(out, (t, j + 1, 0), s1)
            store(out, (t, j + 2, 0), s2)
            store(out, (t, j + 3, 0), s3)


@step
def score(work: Gibbs, tiles: int) -> None:
    """Find the scores, if they are kept. It must come between new points and a build."""
    multiply(work.scores, work.slopes, work.points, min(tiles, len(work.scores)))


@step
def build(work: Gibbs, tiles: int, coldness: float) -> None:
    """Fill the kernel for ``epsilon = 1 / coldness``.

    Each target point's largest entry is 1, so an outlier cannot underflow. The exponents that
    were taken off are left in the factors.
    """
    scores, logits, kernel, coldness = work.scores, work.logits, work.kernel, coldness * BITS
    for t in range(tiles):
        top = full(kernel, -np.inf)
        for j in range(0, len(work.slopes), 4):
            if len(scores):
                s0, s1 = load(scores, (t, j, 0)), load(scores, (t, j + 1, 0))
                s2, s3 = load(scores, (t, j + 2, 0)), load(scores, (t, j + 3, 0))
            else:
                s0, s1, s2, s3 = four_products(work.slopes, j, work.points[t])
            s0, s1 = s0 * coldness + logits[j], s1 * coldness + logits[j + 1]
            s2, s3 = s2 * coldness + logits[j + 2], s3 * coldness + logits[j + 3]
            store(kernel, (t, j, 0), s0)
            store(kernel, (t, j + 1, 0), s1)
            store(kernel, (t, j + 2, 0), s2)
            store(kernel, (t, j + 3, 0), s3)
            top = maximum(top, maximum(maximum(s0, s1), maximum(s2, s3)))
        store(work.factors, (t, 0, 0), top)
        for j in range(len(work.slopes)):
            store(kernel, (t, j, 0), exp2(load(kernel, (t, j, 0)) - top))


@step
def raise_to_fourth(work: Gibbs, tiles: int) -> None:
    """Replace ``K`` with ``(K v) ** 4``, again with largest entries of 1.

    Those of ``K v`` are left in the factors.
    """
    kernel, v = work.kernel, work.scaling
    for t in range(tiles):
        top = full(kernel, 0.0)
        for j in range(0, len(work.slopes), 2):
            both = maximum(load(kernel, (t, j, 0)) * v[j], load(kernel, (t, j + 1, 0)) * v[j + 1])
            top = maximum(top, both)
        store(work.factors, (t, 0, 0), top)
        factors = 1 / top
        for j in range(len(work.slopes)):
            root = load(kernel, (t, j, 0)) * v[j] * factors
            root = if_positive(root - LEAST_ROOT, root)
            store(kernel, (t, j, 0), (root * root) * (root * root))


@step
def received(work: Gibbs, t: int) -> Any:
    """``sum_j K_ij v_j`` on one tile."""
    kernel, v = work.kernel, work.scaling
    s0 = s1 = s2 = s3 = full(kernel, 0.0)
    for j in range(0, len(work.slopes), 4):
        s0 += load(kernel, (t, j, 0)) * v[j]
        s1 += load(kernel, (t, j + 1, 0)) * v[j + 1]
        s2 += load(kernel, (t, j + 2, 0)) * v[j + 2]
        s3 += load(kernel, (t, j + 3, 0)) * v[j + 3]
    return (s0 + s1) + (s2 + s3)


@step
def _four_factors(work: Gibbs, t: int, slack: Slack | None) -> tuple[Any, ...]:
    """Set ``u`` on four tiles, which share each load of ``v``."""
    kernel, weights = work.kernel, work.weights
    s0 = s1 = s2 = s3 = full(kernel, 0.0)
    for j in range(len(work.slopes)):
        v = work.scaling[j]
        s0, s1 = s0 + load(kernel, (t, j, 0)) * v, s1 + load(kernel, (t + 1, j, 0)) * v
        s2, s3 = s2 + load(kernel, (t + 2, j, 0)) * v, s3 + load(kernel, (t + 3, j, 0)) * v
    u0, u1 = flows(weights, t, s0, slack), flows(weights, t + 1, s1, slack)
    u2, u3 = flows(weights, t + 2, s2, slack), flows(weights, t + 3, s3, slack)
    store(work.factors, (t, 0, 0), u0)
    store(work.factors, (t + 1, 0, 0), u1)
    store(work.factors, (t + 2, 0, 0), u2)
    store(work.factors, (t + 3, 0, 0), u3)
    return u0, u1, u2, u3


@step
def _sweep_four(work: Gibbs, t: int, first: bool, slack: Slack | None) -> None:
    """Four tiles are read again while still in cache, and share one visit to the running sums."""
    kernel, (u0, u1, u2, u3) = work.kernel, _four_factors(work, t, slack)
    for j in range(len(work.slopes)):
        sums = load(kernel, (t, j, 0)) * u0 + load(kernel, (t + 1, j, 0)) * u1
        sums = sums + load(kernel, (t + 2, j, 0)) * u2 + load(kernel, (t + 3, j, 0)) * u3
        store(work.running, (j, 0), sums if first else sums + load(work.running, (j, 0)))


@step
def sweep(work: Gibbs, tiles: int, backwards: bool, slack: Slack | None) -> None:
    """Set the factors, which give each target point its own mass, and then the sums.

    Sweeping to and fro meets the tiles that the last sweep left in cache first.
    """
    kernel, running, fours = work.kernel, work.running, tiles // 4
    for four in range(fours):
        _sweep_four(work, tiles - 4 * four - 4 if backwards else 4 * four, four == 0, slack)
    start = 0 if backwards else 4 * fours
    for t in range(start, start + tiles % 4):
        store(work.factors, (t, 0, 0), flows(work.weights, t, received(work, t), slack))
    for j in range(0, len(running), 4):
        s0 = s1 = s2 = s3 = full(kernel, 0.0)
        if fours:
            s0, s1 = load(running, (j, 0)), load(running, (j + 1, 0))
            s2, s3 = load(running, (j + 2, 0)), load(running, (j + 3, 0))
        for t in range(start, start + tiles % 4):
            u = load(work.factors, (t, 0, 0))
            s0, s1 = s0 + load(kernel, (t, j, 0)) * u, s1 + load(kernel, (t, j + 1, 0)) * u
            s2, s3 = s2 + load(kernel, (t, j + 2, 0)) * u, s3 + load(kernel, (t, j + 3, 0)) * u
        store_totals(work.sums, (j // LANES, 0, j % LANES), (s0, s1, s2, s3))


@step
def find_moments(work: Gibbs, tiles: int, moments: ndarray) -> None:
    """After a sweep, set ``sum_i K_ij u_i x_i``, in tiles over ``j``. It uses the kernel up."""
    kernel, (rows, dim) = work.kernel, work.slopes.shape
    for t in range(tiles):
        factors = load(work.factors, (t, 0, 0))
        for j in range(rows):
            store(kernel, (t, j, 0), load(kernel, (t, j, 0)) * factors)
    clear(moments)
    add_sums(moments, kernel, rows, work.points, dim, tiles)
