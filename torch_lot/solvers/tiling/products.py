"""The two matrix products that the kernels are made of.

They read tiles where they lie and use no threads of their own, so a result does not depend on the
thread count. Each takes four rows at a time, which hides the latency of a multiply-add.
"""

from typing import Any

from numpy import ndarray

from ..jit.lanes import LANES, add_totals, full, is_double, load
from ..jit.steps import step

LONG_PANEL = 16  # tiles: enough to repay summing the lanes, and few enough to stay in cache
LONG_SCORE = 8  # dimensions; in more, scores are worth keeping


@step
def _two_products(factors: ndarray, row: int, tile: ndarray, lane: int) -> tuple[Any, Any]:
    s0 = s1 = full(tile, 0.0)
    for k in range(factors.shape[1]):
        x = load(tile, (k, lane))
        s0, s1 = s0 + x * factors[row, k], s1 + x * factors[row + 1, k]
    return s0, s1


@step
def four_products(factors: ndarray, row: int, tile: ndarray, lane: int = 0) -> tuple[Any, ...]:
    """Rows ``row:row + 4`` of ``factors @ tile``, from ``lane`` on."""
    if is_double(tile):  # four sums in float64 would not fit the registers
        return _two_products(factors, row, tile, lane) + _two_products(factors, row + 2, tile, lane)
    s0 = s1 = s2 = s3 = full(tile, 0.0)
    for k in range(factors.shape[1]):
        x = load(tile, (k, lane))
        s0, s1 = s0 + x * factors[row, k], s1 + x * factors[row + 1, k]
        s2, s3 = s2 + x * factors[row + 2, k], s3 + x * factors[row + 3, k]
    return s0, s1, s2, s3


@step
def add_four_sums(
    out: ndarray, first: ndarray, j: int, second: ndarray, columns: int, start: int, stop: int
) -> None:
    """Add ``sum_i first[j, i] second[k, i]`` over some tiles, for four ``j`` and ``k < columns``.

    ``out`` is in tiles too, with ``j`` along the lanes.
    """
    for k in range(columns):
        s0 = s1 = s2 = s3 = full(first, 0.0)
        for t in range(start, stop):
            value = load(second, (t, k, 0))
            s0 += load(first, (t, j, 0)) * value
            s1 += load(first, (t, j + 1, 0)) * value
            s2 += load(first, (t, j + 2, 0)) * value
            s3 += load(first, (t, j + 3, 0)) * value
        add_totals(out, (j // LANES, k, j % LANES), (s0, s1, s2, s3))


@step
def add_sums(
    out: ndarray, first: ndarray, rows: int, second: ndarray, columns: int, tiles: int
) -> None:
    """The same for all ``j < rows``, over all tiles."""
    for start in range(0, tiles, LONG_PANEL):
        for j in range(0, rows, 4):
            add_four_sums(out, first, j, second, columns, start, min(start + LONG_PANEL, tiles))
