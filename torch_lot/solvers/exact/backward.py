"""The compiled form of :meth:`.SparsePlan.pull_back`, straight from the memo."""

from typing import Any

import numpy as np
from numpy import ndarray

from ..jit.cache import compiled
from ..jit.memory import Heap, blank, clear
from ..jit.steps import step
from ..jit.team import claims, together


@step
def _arc(target: ndarray, reference: ndarray, node: int) -> tuple[int, int, float]:
    """Its two ends and its flow."""
    if node < len(target):
        return node, int(target[node, 0]), target[node, 1]
    j = node - len(target)
    return int(reference[j, 0]), j, reference[j, 1]


@step
def _add(
    target: ndarray, reference: ndarray, slope: ndarray, received: ndarray, out: ndarray
) -> None:
    """Add what one reference's map carries back."""
    clear(received)
    for node in range(len(target) + len(reference)):
        _, j, flow = _arc(target, reference, node)
        received[j] += flow
    for node in range(len(target) + len(reference)):
        i, j, flow = _arc(target, reference, node)
        share = out.dtype.type(flow / received[j])
        for k in range(out.shape[1] if flow > 0 else 0):
            out[i, k] += slope[j, k] * share


@step
def _task(
    heap: Heap, cursor: ndarray, offsets: ndarray, memo: Any, slope: ndarray, out: ndarray
) -> None:
    (targets, references), received = memo, blank(heap, np.float64, (slope.shape[2],))
    for row in claims(cursor):
        start, stop = offsets[row], offsets[row + 1]
        clear(out[start:stop])
        for number in range(slope.shape[1]):
            target, reference = targets[start:stop, number], references[row, number]
            _add(target, reference, slope[row, number], received, out[start:stop])


@compiled
def pull_back_rows(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """Takes the rows' offsets, both memos, the slope, and the gradient ``(stored, d)``."""
    return together(launcher, threads, _task, arguments)
