"""How near the CPU kernel's inner loops come to what one core can do."""

from collections.abc import Sequence

import numpy as np
import torch
from numba import njit

from experiments.benchmarks.measure import timed
from experiments.common import arguments, table
from torch_lot.solvers.entropic.cpu.gibbs import allocate_gibbs, build, sweep
from torch_lot.solvers.jit.lanes import LANES, load, store, total
from torch_lot.solvers.jit.memory import Heap, blank
from torch_lot.solvers.jit.steps import step
from torch_lot.solvers.jit.team import together


@njit
def arithmetic(values: np.ndarray, rounds: int) -> float:
    """Six independent chains of multiply-adds, all in registers."""
    x = a = load(values, 0)
    b, c, d, e, f = x + 1.0, x + 2.0, x + 3.0, x + 4.0, x + 5.0
    for _ in range(rounds):
        a, b, c, d, e, f = a * x + x, b * x + x, c * x + x, d * x + x, e * x + x, f * x + x
    return total(a + b + c + d + e + f)


@njit
def streaming(values: np.ndarray, rounds: int) -> float:
    """One multiply-add for each number read, as in a product with the kernel."""
    x = a = b = c = d = load(values, 0)
    for _ in range(rounds):
        for i in range(0, len(values), 4 * LANES):
            a, b = a + load(values, i) * x, b + load(values, i + LANES) * x
            c, d = c + load(values, i + 2 * LANES) * x, d + load(values, i + 3 * LANES) * x
    return total(a + b + c + d)


@step
def _sweeps(heap: Heap, rounds: int) -> None:
    weights = blank(heap, np.float32, (160 // LANES, 1, LANES))
    work = allocate_gibbs(heap, weights, weights, 70, 0, False)
    for t in range(len(weights)):
        store(weights, (t, 0, 0), 0.5)
    for j in range(len(work.logits)):
        work.logits[j], work.scaling[j] = 0, 1
    build(work, len(weights), 1.0)
    for count in range(rounds):
        sweep(work, len(weights), count % 2 == 0, None)


@njit
def sweeping(_: None, rounds: int) -> bool:
    """The solver's own iteration: two multiply-adds for each entry of the kernel."""
    return together(0, 1, _sweeps, (rounds,))


def main(argv: Sequence[str] | None = None) -> None:
    """Print billions of float32 multiply-adds a second."""
    work = arguments(__doc__, argv, work=10**9).work
    small, large = (torch.full((size,), 0.5).numpy() for size in (2**12, 2**16))  # on cache lines
    jobs = [
        ("In registers", arithmetic, small, 6 * LANES),
        ("Reading 16 KiB, from the first cache", streaming, small, small.size),
        ("Reading 256 KiB, from the second", streaming, large, large.size),
        ("Our iteration on a digit, 160 x 70 (45 KiB)", sweeping, None, 2 * 160 * 70),
    ]
    rows = []
    for name, function, given, each in jobs:
        seconds, _ = timed(lambda f=function, x=given, n=work // each: f(x, n))
        rows.append([name, work / seconds / 1e9])
    table(["One core", "Multiply-adds a nanosecond"], rows)


if __name__ == "__main__":
    main()
