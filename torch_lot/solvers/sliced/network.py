"""Sort every lane at once, by Batcher's odd-even merges.

Its comparisons do not depend on the values, so they need no branch, and one serves all the lanes.
"""

from numpy import ndarray

from ..jit.lanes import if_above, load, store
from ..jit.steps import separate_step, step


@step
def _exchange(keys: ndarray, riders: ndarray, ridden: bool, low: int, high: int) -> None:
    a, b = load(keys, (low, 0)), load(keys, (high, 0))
    store(keys, (low, 0), if_above(a, b, b, a))
    store(keys, (high, 0), if_above(a, b, a, b))
    if ridden:
        c, d = load(riders, (low, 0)), load(riders, (high, 0))
        store(riders, (low, 0), if_above(a, b, d, c))
        store(riders, (high, 0), if_above(a, b, c, d))


@step
def _merge(keys: ndarray, riders: ndarray, ridden: bool, start: int, half: int, stop: int) -> None:
    """Merge the sorted run of ``half`` rows at ``start`` with the next, which ends at ``stop``."""
    for low in range(start, stop - half):
        _exchange(keys, riders, ridden, low, low + half)
    gap = half // 2
    while gap:
        for first in range(start + gap, stop - gap, 2 * gap):
            for low in range(first, min(first + gap, stop - gap)):
                _exchange(keys, riders, ridden, low, low + gap)
        gap //= 2


@separate_step
def sort(keys: ndarray, riders: ndarray, ridden: bool, count: int) -> None:
    """Sort ``count`` rows of ``(n, LANES)`` keys. If ``ridden``, the riders move with them.

    Each run is merged as soon as its halves are, while they are still in cache.
    """
    for done in range(2, count + 2, 2):
        half = 1
        while half < count and (done % (2 * half) == 0 or done >= count):
            start = (done - 1) // (2 * half) * (2 * half)
            if start + half < count:
                _merge(keys, riders, ridden, start, half, min(start + 2 * half, count))
            half *= 2
