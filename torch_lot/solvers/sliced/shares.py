"""The compiled form of :func:`~..exact.quantile.share_means`, for equal shares, and its adjoint.

Each lane is a sorted sequence of its own. They are taken a window at a time: the running sums
advance in all lanes at once, and then each lane looks up the few places where its shares end.
Levels are counted in shares, so those places are where a level passes a whole number.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..jit.elementary import floor
from ..jit.lanes import LANES, full, if_above, load, store
from ..jit.memory import Heap, blank, clear
from ..jit.steps import separate_step, step

HALVINGS = 5
WINDOW = 2**HALVINGS
AHEAD = 8  # ends that are listed without asking whether a lane has that many


class Scan(NamedTuple):
    """A window's sums, in float64. Row ``k`` holds those of the points before its point ``k``."""

    levels: ndarray  # (WINDOW + 1, LANES)
    areas: ndarray  # (WINDOW + 1, LANES): the integral over the share that is being filled
    turns: ndarray  # (WINDOW, 2, LANES): see `mark`
    spare: ndarray  # (2, WINDOW, LANES), for its caller
    ends: ndarray  # the whole numbers that the levels pass in the window, in a list
    holders: ndarray  # for each, `LANES` times the point that carries a level there, plus the lane


@step
def allocate_scan(heap: Heap, quantiles: int) -> Scan:
    """Room for one thread."""
    turns = blank(heap, np.float64, (WINDOW, 2, LANES))
    spare = blank(heap, np.float64, (2, WINDOW, LANES))
    clear(turns)
    clear(spare)
    sums = blank(heap, np.float64, (2, WINDOW + 1, LANES))
    length = (LANES * quantiles + AHEAD,)
    ends, holders = blank(heap, np.float64, length), blank(heap, np.intp, length)
    return Scan(sums[0], sums[1], turns, spare, ends, holders)


@step
def begin(scan: Scan) -> tuple[Any, Any]:
    """The level and the area before any point."""
    return full(scan.levels, 0.0), full(scan.levels, 0.0)


@step
def rise(scan: Scan, k: int, level: Any, weight: Any) -> Any:
    """Take in the weight of the window's point ``k``; return the level after it."""
    store(scan.levels, (k, 0), level)
    return level + weight


@step
def advance(scan: Scan, k: int, level: Any, area: Any, weight: Any, x: Any) -> tuple[Any, Any]:
    """The same, with the area. It starts anew in each share, so no far point swamps another."""
    store(scan.areas, (k, 0), area)
    after = rise(scan, k, level, weight)
    whole = floor(after)
    return after, if_above(whole, level, (after - whole) * x, area + (after - level) * x)


@step
def close(scan: Scan, count: int, level: Any) -> None:
    """End a window of ``count`` points."""
    for k in range(count, WINDOW + 1):
        store(scan.levels, (k, 0), level)


@step
def _list_ends(scan: Scan, lanes: int, last: int) -> int:
    """List the whole numbers, up to ``last``, that the levels pass; return their count."""
    levels, count = scan.levels, 0
    for lane in range(lanes):
        if not levels[WINDOW, lane] >= 0:  # a bad row may hold anything
            continue
        passed = min(int(levels[0, lane]), last)
        more = min(int(levels[WINDOW, lane]), last) - passed
        for j in range(AHEAD):
            scan.ends[count + j], scan.holders[count + j] = passed + 1.0 + j, lane
        for j in range(AHEAD, more):
            scan.ends[count + j], scan.holders[count + j] = passed + 1.0 + j, lane
        count += more
    return count


@step
def _find_holders(scan: Scan, lanes: int, last: int) -> int:
    """Bisect for all the ends side by side, so that none waits for a load or a missed branch."""
    count, levels = _list_ends(scan, lanes, last), scan.levels.flat
    for power in range(HALVINGS - 1, -1, -1):
        stride = LANES << power
        for j in range(count):
            scan.holders[j] += (levels[np.uintp(scan.holders[j] + stride)] < scan.ends[j]) * stride
    return count


@step
def _end(scan: Scan, j: int) -> tuple[int, int, int]:
    """Its level, its point and its lane."""
    return int(scan.ends[j]), scan.holders[j] // LANES, scan.holders[j] % LANES


@separate_step
def emit(scan: Scan, x: ndarray, unit: float, out: ndarray) -> None:
    """Write the shares that end in the window, whose points are ``(count, LANES or 1)``.

    ``out`` is ``(lanes in use, quantiles)``.
    """
    levels, areas, spread = scan.levels, scan.areas, x.shape[1] > 1
    for j in range(_find_holders(scan, len(out), out.shape[1])):
        end, k, lane = _end(scan, j)
        missing = end - levels[k, lane]
        area = areas[k, lane] * (missing <= 1) + min(missing, 1.0) * x[k, lane * spread]
        out[lane, end - 1] = area * unit


@step
def finish(scan: Scan, area: Any, unit: float, out: ndarray) -> None:
    """Write the last share, where rounding has left the level just short of its end."""
    store(scan.areas, (0, 0), area)
    for lane in range(len(out)):
        filled = scan.levels[WINDOW, lane] - (out.shape[1] - 1)
        if filled < 1:
            out[lane, out.shape[1] - 1] = scan.areas[0, lane] / filled * unit


@step
def begin_back(scan: Scan, slopes: ndarray, unit: float, x: Any) -> tuple[Any, Any, Any]:
    """The slope, the gain and the point to start from, given ``(lanes in use, quantiles)``."""
    store(scan.areas, (0, 0), 0.0)
    for lane in range(len(slopes)):
        scan.areas[0, lane] = slopes[lane, 0] * unit
    zeros = full(scan.areas, 0.0)
    return load(scan.areas, (0, 0)), zeros, zeros + x


@separate_step
def mark(scan: Scan, slopes: ndarray, unit: float) -> None:
    """Note at each point by how much the slope turns in it, and what that adds to its pull."""
    levels, turns = scan.levels, scan.turns
    for j in range(_find_holders(scan, len(slopes), slopes.shape[1] - 1)):
        end, k, lane = _end(scan, j)
        turn = (np.float64(slopes[lane, end]) - slopes[lane, end - 1]) * unit
        turns[k, 0, lane] += turn
        turns[k, 1, lane] += turn * (levels[k + 1, lane] - end)


@step
def carry_back(scan: Scan, k: int, state: tuple[Any, Any, Any], x: Any) -> tuple[Any, Any]:
    """The gradient of the window's point ``k``, and the state, whose gain is that of its weight."""
    slope, gain, last = state
    point = full(scan.areas, 0.0) + x
    weight = load(scan.levels, (k + 1, 0)) - load(scan.levels, (k, 0))
    pull = load(scan.turns, (k, 1, 0)) + weight * slope
    state = slope + load(scan.turns, (k, 0, 0)), gain + slope * (point - last), point
    store(scan.turns, (k, 0, 0), 0.0)
    store(scan.turns, (k, 1, 0), 0.0)
    return pull, state
