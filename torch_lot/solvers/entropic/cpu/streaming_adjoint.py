"""The two passes of :mod:`.adjoint` over a streamed target: the system, then the gradients."""

from typing import Any, NamedTuple

from numpy import ndarray

from ...jit.cache import compiled
from ...jit.lanes import LANES, store
from ...jit.memory import Heap, clear, runs
from ...jit.steps import step
from ...jit.team import claims, together
from ...tiling.products import LONG_PANEL, add_sums
from ...tiling.tiled import EVERY, WEIGHTY, Tiled, scatter
from .adjoint import (
    MARGINAL,
    MULTIPLIER,
    OFFSET,
    Arcs,
    Gauge,
    add_system,
    add_totals_of,
    allocate_arcs,
    balance,
    by_points,
    by_weights,
    centre,
    take_slope,
    value_arcs,
    weigh_excess,
)
from .gibbs import Gibbs
from .streaming import Stream, add_tiles, allocate_panel, build_panel, select_part


class Slope(NamedTuple):
    """What both passes are given."""

    gradient: ndarray  # (m, d), at the map
    reference: ndarray  # (m, d)
    weights: ndarray  # (m,), the reference's
    epsilon: float
    vectors: ndarray  # (VECTORS, width): the offsets, and in the second pass the multipliers


class Found(NamedTuple):
    """What the second pass fills in. A gradient that is not wanted has no rows."""

    warmth: ndarray  # (parts,)
    reference_points: ndarray  # (parts, width / LANES, d, LANES)
    points: ndarray  # (n, d)
    weights: ndarray  # (n,)


@step
def _start(arcs: Arcs, slope: Slope) -> None:
    clear(arcs.links)
    take_slope(arcs, slope.gradient, slope.weights)
    for j in range(len(slope.reference)):
        for k in range(slope.reference.shape[1]):
            arcs.turned[1, k, j] = slope.reference[j, k]
    for row in range(len(arcs.vectors)):
        for j in range(arcs.vectors.shape[1]):
            arcs.vectors[row, j] = slope.vectors[row, j]


@step
def _system_task(
    heap: Heap, cursor: ndarray, given: Any, asked: Any, links: ndarray, sums: ndarray
) -> None:
    stream, slope = Stream(*given), Slope(*asked)
    tiled, work = allocate_panel(heap, stream, LONG_PANEL)
    arcs = allocate_arcs(heap, work)
    for number in claims(cursor):
        _start(arcs, slope)
        part = select_part(stream, number, tiled, WEIGHTY)
        for start in range(0, part.size, LONG_PANEL * LANES):
            tiles = build_panel(tiled, work, part, start)
            value_arcs(work, arcs, tiles)
            add_totals_of(work.kernel, work, arcs, tiles, arcs.vectors[MARGINAL])
            add_system(work, arcs, tiles)
        add_tiles(links[number], arcs.links)
        for row in range(sums.shape[1]):
            for j in range(sums.shape[2]):
                sums[number, row, j] = arcs.vectors[row, j]


@step
def _write(
    tiled: Tiled, work: Gibbs, arcs: Arcs, start: int, count: int, found: Found, first: int
) -> None:
    """Write the gradients of the panel from ``start``, of ``count`` points in a part."""
    places, count = tiled.places[start:], min(count - start, LONG_PANEL * LANES)
    for t in range(runs(count, LANES)):
        if len(found.points):
            by_points(work, arcs, t, tiled.spare)
            scatter(tiled.spare, places, t, count, found.points[first:])
        if len(found.weights):
            store(tiled.spare, (0, 0), by_weights(work, arcs, t))
            for lane in range(min(count - t * LANES, LANES)):
                found.weights[first + places[t * LANES + lane]] = tiled.spare[0, lane]


@step
def _gradients_task(heap: Heap, cursor: ndarray, given: Any, asked: Any, out: Any) -> None:
    stream, slope, found = Stream(*given), Slope(*asked), Found(*out)
    tiled, work = allocate_panel(heap, stream, LONG_PANEL)
    arcs, (rows, dim) = allocate_arcs(heap, work), work.slopes.shape
    _start(arcs, slope)
    for number in claims(cursor):
        part = select_part(stream, number, tiled, EVERY if len(found.weights) else WEIGHTY)
        for start in range(0, part.size, LONG_PANEL * LANES):
            tiles = build_panel(tiled, work, part, start)
            value_arcs(work, arcs, tiles)
            centre(work, arcs, tiles, arcs.vectors[OFFSET])
            centre(work, arcs, tiles, arcs.vectors[MULTIPLIER])
            found.warmth[number] += weigh_excess(work, arcs, tiles, 1 / slope.epsilon)
            if len(found.reference_points):
                clear(arcs.by_reference)
                add_sums(arcs.by_reference, arcs.excess, rows, work.points, dim, tiles)
                add_tiles(found.reference_points[number], arcs.by_reference)
            _write(tiled, work, arcs, start, part.size, found, number * stream.length)


@compiled
def stream_system(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """Takes a stream and a slope, then each part's links, and its first vectors."""
    return together(launcher, threads, _system_task, arguments)


@compiled
def balance_stream(
    links: ndarray, vectors: ndarray, weights: ndarray, size: int, gauge: Gauge
) -> float:
    """:func:`.adjoint.balance`, between the two passes."""
    return balance(links, vectors, weights, size, gauge, 0.0)


@compiled
def stream_gradients(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """Takes a stream, a slope and what is to be found."""
    return together(launcher, threads, _gradients_task, arguments)
