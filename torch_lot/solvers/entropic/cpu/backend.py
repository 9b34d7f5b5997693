"""Our Numba kernels: a thread for each small problem, all threads streaming a large one."""

import math
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from ....kernels.interface import Inputs
from ....measures import Storage
from ...jit.threads import arrays
from ...tiling.rows import over_rows
from .. import adjoint
from ..ascent import ascend
from ..laplacian import LARGEST_LINKED
from ..problem import MEMORY_BUDGET, Problem, Solution, piecewise
from . import streamed
from .forward import solve_rows
from .solving import Job

LARGEST_STORED = 2**26  # bytes of one thread's kernel; a larger one is built anew in every pass


def most_stored(size: int, dtype: torch.dtype) -> int:
    """How many target points a stored kernel may have."""
    return LARGEST_STORED // (size * dtype.itemsize)


def run(kernel: Any, targets: Storage, job: Job, dtype: torch.dtype, *rest: Any) -> ndarray:
    """Run a kernel on as many threads as the memory budget allows two matrices each."""
    size = job.weights.shape[1]
    matrix = min(targets.weights.shape[-1] * size * dtype.itemsize, LARGEST_STORED)
    most = MEMORY_BUDGET // (2 * matrix)
    return over_rows(kernel, targets, (dtype, dtype), size, job[:], *rest, most=most)


def _fits(problem: Problem) -> bool:
    _, count, size, _ = problem.shape
    most = most_stored(size, problem.target.points.dtype)
    return count <= most or bool((problem.target.weights != 0).sum(1).max() <= most)


def solve(problem: Problem) -> Solution:
    """Solve on the CPU. A row's path depends on its own size alone, not on its padding."""
    if _fits(problem):
        return _stored(problem)
    if problem.shape[0] > 1:
        return piecewise(solve, problem.split(1))
    return ascend(problem, streamed.StreamedKernel(problem.target))


def _stored(problem: Problem) -> Solution:
    (rows, _, size, dim), target, reference = problem.shape, problem.target, problem.reference
    dtype, new = target.points.dtype, target.points.new_zeros
    weights = target.weights.masked_fill(problem.unsolvable[:, None], 0)
    warm = new(0, size) if problem.warm is None else problem.warm
    points, shares, start = arrays(
        reference.points.mT, reference.weights, warm.double()[:, None, :, None]
    )
    job = Job(
        points=points,
        weights=shares,
        warm=start,
        number=-1 if len(reference.weights) > 1 else 0,
        epsilon=float(problem.epsilon),
        tol=float(problem.tol),
        max_iter=int(problem.max_iter),
        most=most_stored(size, dtype),
        widest=math.inf,
        already=True,
    )
    maps, potentials = new(rows, 1, size, dim), new(rows, 1, size, 1, dtype=torch.float64)
    error, iterations = new(rows, 1), new(rows, 1, dtype=torch.int64)
    out = arrays(maps, potentials, error, iterations)
    run(solve_rows, Storage(target.points.mT, weights, None), job, dtype, out)
    return Solution(maps[:, 0], potentials[:, 0, :, 0].to(dtype), error[:, 0], iterations[:, 0])


def pull_back(
    problem: Problem, potentials: Tensor, maps: Tensor, slope: Tensor, wanted: Inputs[bool]
) -> adjoint.Adjoint:
    """Stream rows that are too large to store. Other rows come here only if they are unusual."""
    rows, _, size, _ = problem.shape
    if _fits(problem) or problem.squashed or size > LARGEST_LINKED or problem.unsolvable.any():
        return adjoint.pull_back(problem, potentials, maps, slope, wanted)
    each = [
        streamed.pull_back(part, potentials[row], maps[row], slope[row], wanted)
        for row, part in problem.split(1)
    ]
    return each[0] if rows == 1 else adjoint.Adjoint(*map(torch.cat, zip(*each, strict=True)))
