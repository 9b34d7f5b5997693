"""Find the smallest iteration count at which a peer reaches a target error, and time it."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from experiments.benchmarks.gpu.peers import Peer, Problem
from experiments.benchmarks.measure import timed

INITIAL_ITERATION_COUNT = 16
BISECTION_COUNT = 4  # the result is at most 1/16 above the smallest sufficient count
TIMING_BUDGET = 0.1  # seconds; a call that takes over five times as long is timed once


class PeerResult(NamedTuple):
    """A peer's selected setting, with its error and seconds per batch.

    If ``search_timed_out``, a faster or more accurate setting may exist.
    """

    iteration_count: int
    error: float
    seconds: float
    search_timed_out: bool


def search_iteration_counts(
    evaluate_error: Callable[[int], float], target_error: float, max_iterations: int, timeout: float
) -> list[int]:
    """Double the iteration count until the error is at most ``target_error``, then bisect.

    The doubling also stops at a non-finite error and at ``max_iterations``. No evaluation starts
    after ``timeout`` seconds, except the first.

    Returns:
        The evaluated counts with a finite error: first those that reach ``target_error``, in
        increasing order, then the others by increasing error.
    """
    deadline = time.perf_counter() + timeout
    lower, upper = 0, min(INITIAL_ITERATION_COUNT, max_iterations)
    errors = {upper: evaluate_error(upper)}
    while (
        target_error < errors[upper] < math.inf
        and upper < max_iterations
        and time.perf_counter() < deadline
    ):
        lower, upper = upper, min(2 * upper, max_iterations)
        errors[upper] = evaluate_error(upper)
    for _ in range(BISECTION_COUNT if errors[upper] <= target_error else 0):
        middle = (lower + upper) // 2
        if middle == lower or time.perf_counter() >= deadline:
            break
        errors[middle] = evaluate_error(middle)
        lower, upper = (lower, middle) if errors[middle] <= target_error else (middle, upper)
    finite = [count for count, error in errors.items() if math.isfinite(error)]
    return sorted(finite, key=lambda count: (max(errors[count], target_error), count))


def measure_peer(
    peer: Peer,
    problem: Problem,
    compute_error: Callable[[Any], float],
    *,
    search_row_count: int,
    target_error: float,
    max_iterations: int,
    timeout: float,
) -> PeerResult | None:
    """Time the fastest setting of ``peer`` that reaches ``target_error``, or its most accurate.

    Args:
        peer: The configuration to measure.
        problem: The full batch.
        compute_error: Maps a solver's result to its error, or to NaN if any row is not finite.
        search_row_count: The number of leading rows that ``compute_error`` compares. Rows are
            independent at a fixed iteration count, so the search solves only these.
        target_error: The error to reach.
        max_iterations: The largest iteration count to evaluate.
        timeout: The time limit of the search in seconds, excluding compilation.

    Returns:
        None if every evaluated setting gives non-finite maps.
    """
    solve_batch = solve_subset = peer.create_solver(problem)
    if not peer.has_static_shapes:
        solve_subset = peer.create_solver(problem.take_rows(search_row_count))
    compute_error(solve_batch(1))  # loads kernels, fills the allocator's cache and synchronizes
    start = time.perf_counter()
    candidates = search_iteration_counts(
        lambda count: compute_error(solve_subset(count)), target_error, max_iterations, timeout
    )
    search_timed_out = time.perf_counter() - start >= timeout
    while candidates:
        count = candidates[0]
        seconds, maps = timed(partial(solve_batch, count), TIMING_BUDGET)
        if math.isfinite(error := compute_error(maps)):
            return PeerResult(count, error, seconds, search_timed_out)
        # A row outside the subset overflowed, and would overflow at any larger count too.
        candidates = [other for other in candidates if other < count]
    return None
