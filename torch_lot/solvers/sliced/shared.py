"""Rows that share their points, as images do, so that each slice's order is given.

Weights lie in tiles ``(tiles, n, width)``. Where many rows fill a tile, a lane is a row, and all
follow one slice. Where there are few, each is a tile of width 1, and a lane is one of its slices.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..jit.cache import compiled
from ..jit.lanes import LANES, full, load, prefetch, store
from ..jit.memory import Heap, blank, clear, runs
from ..jit.steps import step
from ..jit.team import claims, together
from . import shares
from .shares import WINDOW, Scan

SOON = 24  # places in the order; a large tile is far out of cache, and this hides the wait


class Strip(NamedTuple):
    """What the lanes follow."""

    narrow: bool
    length: int  # of the orders
    orders: ndarray  # (slices, n), of one slice unless the tile is narrow
    x: ndarray  # (slices, n), in those orders
    tile: ndarray  # (n, width)
    scales: Any  # lanes: the shares in a unit of weight
    spare: ndarray  # (2, WINDOW, LANES), float64: a narrow tile's weights and points
    values: ndarray  # (lanes in use, quantiles), or their slopes


@step
def _strip(
    lines: Any, rows: Any, scan: Scan, values: ndarray, t: int, low: int, narrow: bool
) -> Strip:
    """Tile ``t`` along the slices from ``low``, with its part of ``(rows, slices, quantiles)``."""
    (orders, x), (tiles, scales, abreast, _) = lines, rows
    high = low + abreast
    own = values[t, low:high] if narrow else values[t * LANES : (t + 1) * LANES, low]
    scale = full(scales, scales[t, 0]) if narrow else load(scales, (t, 0))
    return Strip(
        narrow, x.shape[1], orders[low:high], x[low:high], tiles[t], scale, scan.spare, own
    )


@step
def _gather(strip: Strip, start: int, length: int) -> None:
    """Fetch a window, if it cannot be loaded as it lies."""
    for lane in range(len(strip.orders) if strip.narrow else 0):
        order, x = strip.orders[lane, start:], strip.x[lane, start:]
        for k in range(length):
            strip.spare[0, k, lane], strip.spare[1, k, lane] = strip.tile[order[k], 0], x[k]


@step
def _weight(strip: Strip, start: int, k: int) -> Any:
    if strip.narrow:
        return load(strip.spare, (0, k, 0)) * strip.scales
    prefetch(strip.tile, (strip.orders[0, min(start + k + SOON, strip.length - 1)], 0))
    return strip.scales * load(strip.tile, (strip.orders[0, start + k], 0))


@step
def _point(strip: Strip, start: int, k: int) -> Any:
    if strip.narrow:
        return load(strip.spare, (1, k, 0))
    return full(strip.spare, strip.x[0, start + k])


@step
def _means(scan: Scan, strip: Strip, unit: float) -> None:
    (level, area), count = shares.begin(scan), strip.length
    for start in range(0, count, WINDOW):
        length = min(count - start, WINDOW)
        _gather(strip, start, length)
        for k in range(length):
            weight, x = _weight(strip, start, k), _point(strip, start, k)
            level, area = shares.advance(scan, k, level, area, weight, x)
        shares.close(scan, length, level)
        shares.emit(scan, strip.x[:, start:].T, unit, strip.values)
    shares.finish(scan, area, unit, strip.values)


@step
def _without_blanks(strip: Strip, lit: ndarray, orders: ndarray, x: ndarray) -> Strip:
    """A wide strip, less the points that have no weight in any of its rows."""
    count = 0
    for place in range(strip.length):
        orders[0, count], x[0, count] = strip.orders[0, place], strip.x[0, place]
        count += lit[strip.orders[0, place]]
    return Strip(False, count, orders, x, strip.tile, strip.scales, strip.spare, strip.values)


@step
def _solve_task(heap: Heap, cursor: ndarray, lines: Any, rows: Any, unit: float, out: Any) -> None:
    scan, abreast = shares.allocate_scan(heap, out.shape[2]), rows[2]
    strips, lit = runs(out.shape[1], abreast), rows[3]
    orders, x = blank(heap, np.int32, (1, lit.shape[1])), blank(heap, np.float64, (1, lit.shape[1]))
    for item in claims(cursor):
        t, low = item // strips, item % strips * abreast
        if rows[0].shape[2] == 1:  # a constant makes the compiler leave the other case out
            _means(scan, _strip(lines, rows, scan, out, t, low, True), unit)
        else:
            strip = _strip(lines, rows, scan, out, t, low, False)
            _means(scan, _without_blanks(strip, lit[t], orders, x) if lit.size else strip, unit)


@compiled
def solve_lines(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """Takes the lines, the rows, the values' unit, and the values ``(rows, slices, quantiles)``.

    Lines are the orders and the sorted projections. Rows are the tiles, their scales, the number
    of slices that go abreast in a strip, and which points are lit in each tile, unless most are.
    An item is a tile's strip.
    """
    return together(launcher, threads, _solve_task, arguments)


@step
def _add(strip: Strip, place: int, values: Any, factors: ndarray, total: ndarray) -> None:
    """Add lanes, times a factor for each slice, to their points' entries of a tile."""
    if not strip.narrow:
        index = strip.orders[0, place], 0
        store(total, index, values * factors[0] + load(total, index))
        return
    store(strip.spare, (0, 0, 0), values)
    for lane in range(len(strip.orders)):
        total[strip.orders[lane, place], 0] += strip.spare[0, 0, lane] * factors[lane]


@step
def _coordinate(strip: Strip, place: int, column: ndarray) -> Any:
    """Of each lane's point."""
    if not strip.narrow:
        return full(strip.spare, column[strip.orders[0, place]])
    for lane in range(len(strip.orders)):
        strip.spare[0, 1, lane] = column[strip.orders[lane, place]]
    return load(strip.spare, (0, 1, 0))


@step
def _carry_back(scan: Scan, strip: Strip, unit: float, given: Any, sums: Any) -> None:
    (points, directions, ones), (moves, gains, turns) = given, sums
    (level, _), count, slopes = shares.begin(scan), strip.length, strip.values
    _gather(strip, 0, 1)
    state = shares.begin_back(scan, slopes, unit, _point(strip, 0, 0))
    for start in range(0, count, WINDOW):
        length = min(count - start, WINDOW)
        _gather(strip, start, length)
        for k in range(length):
            level = shares.rise(scan, k, level, _weight(strip, start, k))
        shares.close(scan, length, level)
        shares.mark(scan, slopes, unit)
        for k in range(length):
            pull, state = shares.carry_back(scan, k, state, _point(strip, start, k))
            if len(gains):
                _add(strip, start + k, state[1], ones, gains)
            for c in range(len(moves)):
                _add(strip, start + k, pull, directions[:, c], moves[c])
            for c in range(len(turns)):
                turn = pull * _coordinate(strip, start + k, points[:, c])
                store(turns, (c, 0), load(turns, (c, 0)) + turn)


@step
def _pull_back_task(
    heap: Heap, cursor: ndarray, lines: Any, rows: Any, unit: float, given: Any, out: Any
) -> None:
    (points, directions, slopes), (moves, gains, turns), abreast = given, out, rows[2]
    scan, ones = shares.allocate_scan(heap, slopes.shape[2]), blank(heap, np.float64, (LANES,))
    turned = blank(heap, np.float64, (points.shape[1] if len(turns) else 0, LANES))
    narrow = rows[0].shape[2] == 1
    store(ones, 0, 1.0)
    for item in claims(cursor):
        t, part = item // gains.shape[1], item % gains.shape[1]
        for low in range(part * abreast, len(directions), gains.shape[1] * abreast):
            own, sums = (points, directions[low:], ones), (moves[t, part], gains[t, part], turned)
            clear(turned)
            if narrow:
                _carry_back(scan, _strip(lines, rows, scan, slopes, t, low, True), unit, own, sums)
            else:
                _carry_back(scan, _strip(lines, rows, scan, slopes, t, low, False), unit, own, sums)
            lanes = (
                min(abreast, len(directions) - low)
                if narrow
                else min(len(slopes) - t * LANES, LANES)
            )
            for lane in range(lanes):
                row, s = (t, low + lane) if narrow else (t * LANES + lane, low)
                for c in range(len(turned)):
                    turns[row, s, c] = turned[c, lane]


@compiled
def pull_back_lines(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """Takes the lines, the rows, the unit, the points, directions and slopes, and three zeros.

    Those are for the gradients of the points ``(tiles, parts, d, n, width)``, of the weights in
    shares ``(tiles, parts, n, width)``, and of the directions ``(rows, slices, d)``. Any may be
    empty. An item is a part of a tile's strips.
    """
    return together(launcher, threads, _pull_back_task, arguments)
