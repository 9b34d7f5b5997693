"""GeomLoss finds the first potentials, on a sample or on clusters; the shared loop finishes.

It takes one step at each scale, and a step costs several of the loop's. So it is given the part of
the work that can be done on few points.
"""

import io
import math
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from .plain import solve_chunk
from .problem import P, Problem, Solution, piecewise
from .tiles import split

FEW, MANY = 32, 4096  # points in a sample: for a hot start, and for a solve that warms a large one
HOT = 0.5  # the blur of a hot start
COARSE, CELL = 0.1, 0.25  # the blur that clusters serve for, and their width
COMPACT = 20.0  # the extent up to which a sample or clusters stand for a target
ROUGH = 3e-3  # the tolerance on a sample


def build_lock() -> FileLock:
    """Guards KeOps's build cache, which has no lock of its own."""
    return FileLock(
        Path(tempfile.gettempdir(), f"torch_lot-{Path.home().name}.lock"), is_singleton=True
    )


@cache
def library() -> ModuleType:
    """Import GeomLoss, and with it KeOps, which prints and may compile."""
    with build_lock(), redirect_stdout(io.StringIO()):
        return import_module("geomloss")


def _sampled(problem: P, count: int) -> P:
    """With points of equal weight, at uneven steps through each target's mass."""
    points, weights = problem.target[:2]
    places = torch.arange(count, dtype=weights.dtype, device=weights.device)
    levels = weights.cumsum(1)
    wanted = (places + (places * 0.618 + 0.5).frac()) / count * levels[:, -1:]
    chosen = torch.searchsorted(levels, wanted).clamp_max_(weights.shape[1] - 1)
    sample = problem.target._replace(
        points=points.take_along_dim(chosen[:, None], 2),
        weights=torch.full_like(wanted, 1 / count),
        outliers=None,
    )
    return replace(problem, target=sample)


def _potentials(problem: Problem, blur: float, **options: Any) -> Tensor:
    """By GeomLoss. Its diameter is fixed, or batch mates would change it."""
    loss = library().SamplesLoss(
        blur=blur, reach=problem.reach, debias=False, potentials=True, **options
    )
    (x, a), (y, b) = problem.target[:2], problem.reference[:2]
    inputs = a, x.mT, b.expand(len(x), -1), y.mT.expand(len(x), -1, -1)
    with torch.no_grad():  # GeomLoss switches gradients on, and this switches them back
        _, dual = loss(*(tensor.contiguous() for tensor in inputs))
    return problem.from_costs(dual.view(len(x), -1)).nan_to_num_(0, 0, 0)


def warmed(problem: P, finish: Callable[[P], Solution], on_keops: bool) -> P:
    """The problem with potentials to start from. ``finish`` solves one that has them."""
    if problem.warm is not None:
        return problem
    rows, count, _, dim = problem.shape
    compact = (
        problem.target.extent.maximum(problem.reference.extent) < COMPACT
    ) & ~problem.unsolvable
    if count < 4 * MANY or not compact.all():
        backend = "online" if on_keops else "tensorized"
        warm = _potentials(_sampled(problem, FEW), HOT, diameter=1.0, backend=backend)
        return replace(problem, warm=warm.where(compact[:, None], problem.start()), heat=math.inf)
    if on_keops and dim <= 3:
        blur = min(max(problem.blur, COARSE), 1.0)
        options = {"backend": "multiscale", "cluster_scale": CELL, "diameter": 2.0, "scaling": 0.9}
        each = [_potentials(problem.rows(slice(k, k + 1)), blur, **options) for k in range(rows)]
        return replace(problem, warm=torch.cat(each), heat=blur**2)
    sample = replace(_sampled(problem, MANY), tol=max(problem.tol, ROUGH))
    return replace(problem, warm=finish(warmed(sample, finish, on_keops)).potentials)


def solve(problem: Problem) -> Solution:
    """Solve on any device."""
    parts = split(problem.weighty())
    return piecewise(lambda part: solve_chunk(warmed(part, solve_chunk, on_keops=False)), parts)
