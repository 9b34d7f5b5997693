"""A network simplex for transport: a greedy start, then pivots on a shortlist of arcs.

It maximises the sum of flow times ``<x_i, y_j>``. No large matrix is stored: a scan computes each
row, shortlists its best arcs, and the solve ends only when a whole scan finds nothing to gain.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..jit.cache import compiled
from ..jit.lanes import LANES, full, largest, load, lowest_bit, maximum, positive_bits, store
from ..jit.memory import Heap, blank, runs
from ..jit.steps import step
from ..jit.team import claims, together
from ..tiling.products import LONG_SCORE, four_products
from .tree import Tree, doubt, enlist, gain, pivot, reprice

ARCS = 6  # shortlisted for each target point, at most; more where it must feed many
MARGIN = 0.015  # how far below a target point's best arc another may be, and be shortlisted
LARGEST_TABLE = 2**22  # scores that are worth storing, when each is a long sum
BUCKETS = 16  # of the sort that lets the target points with the clearest choice go first


class Workspace(NamedTuple):
    """One thread's memory. Vectors over the reference are padded to whole lanes."""

    reference: ndarray  # (d, width)
    table: ndarray  # (n, width): every score, or (0, width) if they are computed when needed
    scores: ndarray  # (width,): one target point's row
    values: ndarray  # (width,): the same, plus prices
    prices: ndarray  # (width,): -inf where there is no reference point, or a full one
    room: ndarray  # (width,)
    arc_scores: ndarray  # (capacity,)
    picks: ndarray  # (width + 1,)
    bucket: ndarray  # (n,)
    arcs: ndarray  # (capacity, 2): the target and the reference node


@step
def allocate_simplex(heap: Heap, n: int, m: int, dim: int, tabled: bool) -> tuple[Workspace, Any]:
    """For up to ``n`` target points: a workspace, and a tree's arrays after its first two."""
    real, whole = np.float64, np.int32
    width, capacity, nodes = runs(m, LANES) * LANES, 3 * ARCS * (n + m), (n + m,)
    work = Workspace(
        reference=blank(heap, real, (dim, width)),
        table=blank(heap, real, (n * tabled, width)),
        scores=blank(heap, real, (width,)),
        values=blank(heap, real, (width,)),
        prices=blank(heap, real, (width,)),
        room=blank(heap, real, (width,)),
        arc_scores=blank(heap, real, (capacity,)),
        picks=blank(heap, whole, (width + 1,)),
        bucket=blank(heap, whole, (n,)),
        arcs=blank(heap, whole, (capacity, 2)),
    )
    score, price = blank(heap, real, nodes), blank(heap, real, nodes)
    noise, depth = blank(heap, real, nodes), blank(heap, whole, nodes)
    child, stack = blank(heap, whole, nodes), blank(heap, whole, nodes)
    after, before = blank(heap, whole, nodes), blank(heap, whole, nodes)
    return work, (score, price, noise, depth, child, after, before, stack)


@step
def _products(work: Workspace, points: ndarray, i: int, j: int) -> Any:
    """Point ``i``'s scores with the lanes of reference points from ``j`` on."""
    score = full(points, 0.0)
    for k in range(len(points)):
        score += load(work.reference, (k, j)) * points[k, i]
    return score


@step
def _score(work: Workspace, points: ndarray, i: int, start: int, stop: int) -> float:
    """Fill whole lanes of point ``i``'s scores and values; return the best value."""
    best = full(points, -np.inf)
    for j in range(start, stop, LANES):
        score = load(work.table, (i, j)) if len(work.table) else _products(work, points, i, j)
        value = score + load(work.prices, j)
        store(work.scores, j, score)
        store(work.values, j, value)
        best = maximum(best, value)
    return largest(best)


@step
def _pick(work: Workspace, best: float, margin: float, most: int) -> int:
    """List the reference points within ``margin`` of the best, best first; return how many."""
    count = 0
    for start in range(0, len(work.values), LANES):
        bits = positive_bits(load(work.values, start) - best + margin)
        while bits:
            j, place = start + lowest_bit(bits), count
            while place > 0 and work.values[work.picks[place - 1]] < work.values[j]:
                work.picks[place] = work.picks[place - 1]
                place -= 1
            work.picks[place] = j
            count = min(count + 1, most)
            bits &= bits - 1
    return count


@step
def _shortlist(work: Workspace, n: int, i: int, count: int, listed: int) -> int:
    """Append point ``i``'s picks to the shortlist; return its new length."""
    for k in range(count):
        work.arcs[listed + k, 0], work.arcs[listed + k, 1] = i, n + work.picks[k]
        work.arc_scores[listed + k] = work.scores[work.picks[k]]
    return listed + count


@step
def _survey(work: Workspace, tree: Tree, points: ndarray, weights: ndarray, most: int) -> int:
    """Note each target point's favourite at the guessed prices, and shortlist the close calls."""
    n, listed = len(weights), 0
    for i in range(n):
        work.bucket[i], tree.parent[i], tree.flow[i] = -1, -1, 0.0
        if weights[i] > 0:
            best = _score(work, points, i, 0, len(work.prices))
            count = _pick(work, best, MARGIN, most)
            tree.parent[i], tree.score[i] = n + work.picks[0], work.scores[work.picks[0]]
            work.bucket[i] = 0
            if count > 1:
                lead = (best - work.values[work.picks[1]]) / MARGIN
                work.bucket[i] = int((1 - lead) * (BUCKETS - 1) + 0.5)
                listed = _shortlist(work, n, i, count, listed)
    return listed


@step
def _fill(
    work: Workspace, tree: Tree, points: ndarray, weights: ndarray, reference_weights: ndarray
) -> None:
    """Build a first tree: each target point pours into its best reference point with room.

    Whichever runs out hangs from the other. On a tie that is the reference point, so that an
    empty arc points to the root. The last of each kind absorbs the rounding error.
    """
    n, targets, unfilled = len(weights), 0, 0
    for i in range(n):
        targets += weights[i] > 0
    for j in range(len(reference_weights)):
        work.room[j], tree.parent[n + j], tree.flow[n + j] = reference_weights[j], -1, 0.0
        unfilled += reference_weights[j] > 0
    for bucket in range(BUCKETS):
        for i in range(n):
            if work.bucket[i] != bucket:
                continue
            targets -= 1
            rest, j, score = weights[i], tree.parent[i] - n, tree.score[i]
            while True:
                if work.prices[j] == -np.inf:
                    _pick(work, _score(work, points, i, 0, len(work.prices)), 1e-300, 1)
                    j, score = work.picks[0], work.scores[work.picks[0]]
                if unfilled == 1 or (rest < work.room[j] and targets > 0):
                    break
                tree.parent[n + j], tree.flow[n + j], tree.score[n + j] = i, work.room[j], score
                rest = max(rest - work.room[j], 0.0)
                work.prices[j] = -np.inf
                unfilled = unfilled - 1
            tree.parent[i], tree.flow[i], tree.score[i] = n + j, rest, score
            work.room[j] -= rest


@step
def _rescore(work: Workspace, tree: Tree, points: ndarray, n: int, m: int) -> None:
    """Score the arcs of a tree that was left by an earlier solve, with the rounding of a scan."""
    for node in range(n + m):
        if tree.parent[node] >= 0:
            i, j = min(node, tree.parent[node]), max(node, tree.parent[node]) - n
            _score(work, points, i, j - j % LANES, j + 1)
            tree.score[node] = work.scores[j]


@step
def _plant(tree: Tree, n: int, reference_weights: ndarray) -> None:
    """Derive the lists of children and the prices from the parents."""
    root, nodes = n, n + len(reference_weights)
    for node in range(nodes):
        tree.child[node] = -1
    for node in range(n, nodes):
        tree.price[node] = -np.inf
        if tree.parent[node] >= 0:
            enlist(tree, node)
        elif reference_weights[node - n] > 0:
            root = node
    tree.price[root], tree.noise[root], tree.depth[root] = 0.0, 0.0, 0
    reprice(tree, n, root)


@step
def _improve(work: Workspace, tree: Tree, n: int, listed: int) -> None:
    """Pivot on the best arc of each block of the shortlist, until a whole round has none."""
    block, k, idle = int(np.sqrt(listed) * 0.5) + 4, 0, 0
    while idle < listed:
        best, chosen = 0.0, -1
        for _ in range(block):
            i, j, score = work.arcs[k, 0], work.arcs[k, 1], work.arc_scores[k]
            profit = gain(tree, i, j, score)
            if profit > best and profit > doubt(tree, i, j, score):
                best, chosen = profit, k
            k = k + 1 if k + 1 < listed else 0
        idle += block
        if chosen >= 0:
            i, j = np.int64(work.arcs[chosen, 0]), np.int64(work.arcs[chosen, 1])
            pivot(tree, n, i, j, work.arc_scores[chosen])
            idle = 0


@step
def _scan(
    work: Workspace, tree: Tree, points: ndarray, n: int, m: int, most: int, listed: int
) -> int:
    """Shortlist the best arcs of every target point that could gain; return the new length."""
    for j in range(m):
        work.prices[j] = tree.price[n + j]
    for i in range(n):
        if tree.parent[i] >= 0:
            best = _score(work, points, i, 0, len(work.prices))
            if best > tree.score[i] + tree.price[tree.parent[i]]:
                count = _pick(work, best, MARGIN, most)
                j, score = n + work.picks[0], work.scores[work.picks[0]]
                if gain(tree, i, j, score) > doubt(tree, i, j, score):
                    listed = _shortlist(work, n, i, count, listed)
    return listed


@step
def solve_tree(
    work: Workspace,
    tree: Tree,
    points: ndarray,
    weights: ndarray,
    reference_weights: ndarray,
    warm: bool,
) -> None:
    """Make the tree optimal, starting from itself if it is ``warm``, or else from the prices.

    The points ``(d, n)`` and the reference are read only if there is no table.
    """
    n, m, targets, listed = len(weights), len(reference_weights), 0, 0
    for i in range(n):
        targets += weights[i] > 0
    if targets == 0:
        return
    most = min(ARCS * (targets + m) // targets, m)
    for j in range(len(work.prices)):
        if warm or j >= m or not reference_weights[j] > 0:
            work.prices[j] = -np.inf
    if warm:
        _rescore(work, tree, points, n, m)
    else:
        listed = _survey(work, tree, points, weights, most)
        _fill(work, tree, points, weights, reference_weights)
    _plant(tree, n, reference_weights)
    while True:
        _improve(work, tree, n, listed)
        kept = listed if listed + most * targets <= 3 * ARCS * (n + m) else 0
        listed = _scan(work, tree, points, n, m, most, kept)
        if listed == kept:
            return


@step
def _take(work: Workspace, points: ndarray, reference: ndarray) -> None:
    """Put a reference ``(d, m)`` in place, and fill the table if there is one."""
    for k in range(len(reference)):
        for j in range(len(work.prices)):
            work.reference[k, j] = reference[k, j] if j < reference.shape[1] else 0.0
    for j in range(0, len(work.prices), LANES):
        for start in range(0, len(work.table), 4):
            i = min(start, len(work.table) - 4)
            s0, s1, s2, s3 = four_products(points.T, i, work.reference, j)
            store(work.table, (i, j), s0)
            store(work.table, (i + 1, j), s1)
            store(work.table, (i + 2, j), s2)
            store(work.table, (i + 3, j), s3)


@step
def _task(
    heap: Heap, cursor: ndarray, problem: Any, guesses: ndarray, parents: ndarray, flows: ndarray
) -> None:
    points, weights, references, reference_weights = problem
    (_, dim, n), m = points.shape, references.shape[2]
    tabled = dim > LONG_SCORE and n >= 4 and n * (m + LANES) <= LARGEST_TABLE
    work, spare = allocate_simplex(heap, n, m, dim, tabled)
    for row in claims(cursor):
        own, tree = row % len(references), Tree(parents[row], flows[row], *spare)
        _take(work, points[row], references[own])
        for j in range(m if len(guesses) else 0):
            work.prices[j] = guesses[row, j]
        solve_tree(work, tree, points[row], weights[row], reference_weights[own], len(guesses) == 0)


@compiled
def solve_trees(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """Takes both sides' standard points and weights, guessed prices, and trees' parents and flows.

    With no guesses, those trees are the start.
    """
    return together(launcher, threads, _task, arguments)
