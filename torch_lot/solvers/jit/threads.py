"""Run kernels on as many threads as torch uses.

Where torch runs on OpenMP, these are torch's own threads: after each tensor operation they spin for
milliseconds, and would take a third of the cores from any others. Elsewhere, and after a fork,
which OpenMP does not survive, they come from a pool. Numba's ``parallel=True`` is not used because
it kills forked DataLoader workers.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Work is counted in entries of a cost matrix. This much repays waking a thread; and after so much
# on each, they all come back to Python, which can then see Ctrl-C.
LEAST_SHARE, LONGEST_ROUND = 2**12, 2**26

_launcher = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
_openmp = ctypes.cast(_launcher, ctypes.c_void_p).value
_importer = os.getpid()  # this module is imported with the package, so before any later fork


def arrays(*tensors: Tensor) -> tuple[np.ndarray, ...]:
    """Contiguous NumPy views."""
    return tuple(tensor.contiguous().numpy() for tensor in tensors)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own pool. It grows on demand."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torch_lot")


def _run(kernel: Any, launcher: int, threads: int, arguments: tuple[Any, ...]) -> None:
    if kernel(launcher, threads, arguments):
        raise MemoryError("A transport kernel could not get the memory that it needs.")


def _on_pool(kernel: Any, threads: int, arguments: tuple[Any, ...]) -> None:
    pool, cursor = _pool(os.getpid()), arguments[0]
    helpers = [pool.submit(_run, kernel, 0, 1, arguments) for _ in range(threads - 1)]
    try:
        _run(kernel, 0, 1, arguments)
    except BaseException:
        cursor[1] = 0  # after Ctrl-C, they take nothing more
        raise
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()


def share(kernel: Any, items: range, cost: int, *arguments: Any, most: int | None = None) -> None:
    """Share items among threads.

    Args:
        kernel: Runs ``task(heap, cursor, *arguments)`` by :func:`~.team.together`. That task
            sets up its scratch space, then handles the items of :func:`~.team.claims`.
        items: Their numbers.
        cost: The work in one.
        arguments: For the task.
        most: A cap on the number of threads.
    """
    worthwhile = min(len(items), len(items) * cost // LEAST_SHARE)
    threads = max(min(torch.get_num_threads(), worthwhile, most or worthwhile), 1)
    length = max(LONGEST_ROUND // cost, 1) * threads
    for start in items[::length]:
        whole = np.array((start, min(start + length, items.stop))), *arguments
        if threads == 1:
            _run(kernel, 0, 1, whole)
        elif _openmp is not None and os.getpid() == _importer:
            _run(kernel, _openmp, threads, whole)
        else:
            _on_pool(kernel, threads, whole)
