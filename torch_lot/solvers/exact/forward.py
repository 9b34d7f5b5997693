"""Exact maps or distances, from a row as it is stored, on one thread: :mod:`.plans`, compiled.

One table of scores serves both the rough entropic solve and the simplex.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..entropic.cpu.ascent import (
    Aim,
    anneal,
    count_stages,
    find_goal,
    take_reference,
)
from ..entropic.cpu.gibbs import Gibbs, allocate_gibbs, multiply
from ..entropic.cpu.state import POTENTIAL, START, STATE_ROWS
from ..jit.cache import compiled
from ..jit.lanes import LANES, load, store
from ..jit.memory import Heap, blank, clear, runs
from ..jit.steps import step
from ..jit.team import claims, together
from ..standardising.compiled import Summary, standardise
from ..tiling.reading import longest, read_row, row_of
from ..tiling.rows import NEEDS_FALLBACK, SUCCESS, Chunk
from ..tiling.tiled import EVERY, Tiled, allocate_tiled, gather, scatter, select
from .distance import RESOLUTION
from .plans import ROUGH_BLUR, ROUGH_ITERATIONS, ROUGH_TOL
from .simplex import Workspace, allocate_simplex, solve_tree
from .tree import Tree


class Desk(NamedTuple):
    """One thread's memory. Only the rough solve is in float32."""

    target: Tiled
    reference: Tiled
    slopes: ndarray  # (rows, d): the reference, nudged
    scores: ndarray  # (1, width, LANES): one tile's
    order: ndarray  # 0, 1, 2 and so on
    weights: ndarray  # (n,)
    reference_weights: ndarray  # (m,)
    sums: ndarray  # (m, d + 1): what each reference point gets, and its mass


@step
def _allocate(heap: Heap, length: int, count: int, size: int, dim: int) -> Desk:
    real = np.float64
    slopes = blank(heap, real, (runs(size, 4) * 4, dim))
    scores = blank(heap, real, (1, runs(size, LANES) * LANES, LANES))
    order = blank(heap, np.intp, (count + LANES,))
    clear(slopes)
    clear(scores)
    for i in range(len(order)):
        order[i] = i
    return Desk(
        allocate_tiled(heap, real, length, count, dim),
        allocate_tiled(heap, real, size, size, dim),
        slopes,
        scores,
        order,
        blank(heap, real, (count + LANES,)),
        blank(heap, real, (size,)),
        blank(heap, real, (size, dim + 1)),
    )


@step
def _read_reference(desk: Desk, points: ndarray, weights: ndarray, nudge: ndarray) -> Summary:
    tiled = desk.reference
    size = select(tiled.places, weights, EVERY)
    tiles = gather(tiled, points, weights, 0, size)
    summary = standardise(tiled, tiles, False)
    for t in range(tiles):
        scatter(tiled.points[t], tiled.places, t, size, desk.slopes)
    for j in range(size):
        desk.reference_weights[j] = tiled.weights[j // LANES, 0, j % LANES]
        for k in range(points.shape[1]):
            desk.slopes[j, k] += nudge[j, k]
    return summary


@step
def _score(desk: Desk, rough: Gibbs, table: ndarray, tiles: int) -> None:
    """Give both solvers their scores and weights."""
    for t in range(tiles):
        multiply(desk.scores, desk.slopes, desk.target.points[t:], 1)
        scatter(desk.scores[0], desk.order, t, tiles * LANES, table)
        for j in range(len(desk.slopes)):
            store(rough.scores, (t, j, 0), load(desk.scores, (0, j, 0)))
        store(rough.weights, (t, 0, 0), load(desk.target.weights, (t, 0, 0)))
        store(desk.weights, t * LANES, load(desk.target.weights, (t, 0, 0)))


@step
def _write_map(desk: Desk, tree: Tree, n: int, points: ndarray, out: ndarray) -> None:
    """A reference point that gets no mass goes to the centre."""
    (size, dim), sums, centre = out.shape, desk.sums, desk.target.centre[0]
    clear(sums)
    for node in range(n + size):
        flow, parent = tree.flow[node], tree.parent[node]
        if parent >= 0 and flow > 0:
            point, own = points[desk.target.places[min(node, parent)]], sums[max(node, parent) - n]
            own[dim] += flow
            for k in range(dim):
                own[k] += (point[k] - centre[k]) * flow
    for j in range(size):
        share = 1 / sums[j, dim] if sums[j, dim] > 0 else 0.0
        for k in range(dim):
            out[j, k] = centre[k] + sums[j, k] * share


@step
def _cost(tree: Tree, n: int, places: ndarray, points: ndarray, reference: ndarray) -> float:
    """:meth:`.SparsePlan.cost`."""
    cost = 0.0
    for node in range(n + len(reference)):
        flow, parent = tree.flow[node], tree.parent[node]
        if parent >= 0 and flow > 0:
            x, y = points[places[min(node, parent)]], reference[max(node, parent) - n]
            for k in range(len(x)):
                cost += flow * (x[k] - y[k]) * (x[k] - y[k])
    return cost


@step
def _write_memo(tree: Tree, n: int, places: ndarray, target: ndarray, reference: ndarray) -> None:
    """:meth:`.SparsePlan.memo`, into zeros; and :func:`.duals.links`, if there is room."""
    for node in range(n + len(reference)):
        flow, parent = tree.flow[node], tree.parent[node]
        if parent >= 0 and flow > 0 and node < n:
            target[places[node], 0], target[places[node], 1] = parent - n, flow
        elif parent >= 0 and flow > 0:
            reference[node - n, 0], reference[node - n, 1] = places[parent], flow
        if parent >= 0 and target.shape[1] > 2 and node < n:
            target[places[node], 2] = parent - n + 1
        elif parent >= 0 and target.shape[1] > 2:
            reference[node - n, 2] = places[parent] + 1


@step
def _guess_prices(
    rough: Gibbs, state: ndarray, tiles: int, stages: int, goal: float, work: Workspace
) -> None:
    anneal(
        rough, tiles, state, state[START], stages, Aim(ROUGH_BLUR**2, goal, ROUGH_ITERATIONS), None
    )
    for j in range(len(work.prices)):
        work.prices[j] = state[POTENTIAL, j] if abs(state[POTENTIAL, j]) < np.inf else 0.0


@step
def _task(heap: Heap, cursor: ndarray, chunk: Chunk, outcomes: ndarray, job: Any, out: Any) -> None:
    (points, weights, nudge, number, most), (maps, squares, target_memo, reference_memo) = job, out
    (size, dim), length = points.shape, longest(chunk, cursor)
    room = runs(min(length, most), LANES) * LANES
    desk = _allocate(heap, length, room, size, dim)
    single = blank(heap, np.float32, (room // LANES, 1, LANES))
    rough = allocate_gibbs(heap, single, single, size, 0, True)  # it needs no points
    state = blank(heap, np.float32, (STATE_ROWS, len(rough.logits)))
    work, lists = allocate_simplex(heap, room, size, 0, True)
    nodes = (room + size,)
    tree = Tree(blank(heap, np.int32, nodes), blank(heap, np.float64, nodes), *lists)

    reference = _read_reference(desk, points, weights, nudge)
    lightest = take_reference(state, desk.reference, size)
    for row in claims(cursor):
        count, outcome = read_row(desk.target, chunk, row, most)
        tiles = runs(count, LANES) if outcome == SUCCESS else 0
        target = standardise(desk.target, tiles, False)
        unusual = not reference.ordinary or (outcome == SUCCESS and not target.ordinary)
        outcomes[row] = NEEDS_FALLBACK if unusual else outcome
        if outcomes[row] != SUCCESS:
            continue
        _score(desk, rough, work.table, tiles)
        stages = count_stages(target, reference, dim, ROUGH_BLUR**2)
        goal = find_goal(state, target, lightest, ROUGH_TOL)
        _guess_prices(rough, state, tiles, stages, goal, work)
        solve_tree(work, tree, work.reference, desk.weights[:count], desk.reference_weights, False)
        if len(maps):
            _write_map(desk, tree, count, row_of(chunk, row)[0], maps[row, number])
        else:
            cost = _cost(tree, count, desk.target.places, row_of(chunk, row)[0], points)
            spans = target.extent * target.scale * reference.extent * reference.scale
            squares[row, number], outcomes[row] = (
                cost,
                NEEDS_FALLBACK if 0 < cost < RESOLUTION * spans else SUCCESS,
            )
        if target_memo.size:
            own = target_memo[chunk[2][row] :, number]
            _write_memo(tree, count, desk.target.places, own, reference_memo[row, number])


@compiled
def solve_rows(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """For :func:`~torch_lot.solvers.tiling.rows.over_rows`, with a job and the results.

    The job is a reference's points, weights, nudge and number, and the most points to take in a
    row. The results are the maps or, if those have no rows, the squared distances; and the two
    parts of the memo, which may have no width.
    """
    return together(launcher, threads, _task, arguments)
