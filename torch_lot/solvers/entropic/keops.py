"""GeomLoss starts and the shared loop finishes, both on KeOps: no matrix is ever stored."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..standardising import Standardised
from .ascent import ascend
from .geomloss import MANY, build_lock, library, warmed
from .problem import Problem, Solution

_built: set[tuple[Any, ...]] = set()


def over_target(values: Tensor) -> Any:
    """Values ``(b, k, n)`` of the target's points, as a symbol."""
    from pykeops.torch import LazyTensor

    return LazyTensor(values.mT[:, :, None].contiguous())


def over_reference(values: Tensor) -> Any:
    """The same for the reference's."""
    from pykeops.torch import LazyTensor

    return LazyTensor(values.mT[:, None].contiguous())


class LazyKernel:
    """A :class:`~torch_lot.solvers.entropic.ascent.Kernel` that is a symbolic formula.

    It passes over the rows that have finished, whose scalings no longer change.
    """

    def __init__(self, target: Standardised) -> None:
        self.target = target

    def _scores(self, rows: Tensor | slice) -> Any:
        x, slopes, logits = self.target.points[rows], self.slopes[rows], self.logits[rows]
        return (over_target(x) * over_reference(slopes)).sum(-1) + over_reference(logits[:, None])

    def build(self, slopes: Tensor, logits: Tensor) -> None:
        """See :meth:`torch_lot.solvers.entropic.ascent.Kernel.build`."""
        self.slopes, self.logits = slopes.expand(len(logits), -1, -1), logits
        self.tops = self._scores(slice(None)).max(2).mT
        self.last: tuple[Tensor, Tensor] | None = None

    def _sums(self, rows: Tensor | slice, scaling: Tensor, moments: bool) -> Tensor:
        kernel = (self._scores(rows) - over_target(self.tops[rows])).exp()
        totals = (kernel * over_reference(scaling[rows, None])).sum(2).mT
        u = self.target.weights[rows, None] / totals
        values = torch.cat([u, u * self.target.points[rows]], 1) if moments else u
        return (kernel * over_target(values)).sum(1).mT

    def sums(self, scaling: Tensor, moments: bool) -> Tensor:
        """See :meth:`torch_lot.solvers.entropic.ascent.Kernel.sums`."""
        if moments or self.last is None or len(scaling) <= 2:
            found = self._sums(slice(None), scaling, moments)
        else:
            changed = (scaling != self.last[0]).any(1)
            changed[:2] = True  # one row alone would be another formula to compile
            rows = changed.nonzero()[:, 0]
            found = self.last[1].index_copy(0, rows, self._sums(rows, scaling, False))
        self.last = scaling, found[:, :1]
        return found


def _can_compile() -> bool:
    return find_spec("pykeops") is not None and bool(shutil.which(os.environ.get("CXX") or "g++"))


@cache
def has_gpu() -> bool:
    """Whether KeOps found CUDA's driver, its runtime compiler and its headers."""
    if not _can_compile():
        return False
    library()
    return bool(import_module("pykeops.config").gpu_available)


@contextmanager
def building(problem: Problem) -> Iterator[None]:
    """The first solve of each variant may compile: do that quietly, one process at a time."""
    (*lengths, dim), points = problem.shape, problem.target.points
    several = tuple(length > 1 for length in lengths)  # an axis of length 1 changes the formula
    start = problem.warm is None and (lengths[1] >= 4 * MANY,)
    variant = type(problem), dim, points.dtype, points.device, several, start
    if variant in _built:
        yield
        return
    if not _can_compile():
        raise RuntimeError(
            'backend="keops" needs the pykeops package (Linux or macOS) and a C++ compiler: '
            'install g++, or point CXX to a compiler. backend="auto" needs neither.'
        )
    if not (points.is_cpu or has_gpu()):  # its code for the CPU would be given the GPU's pointers
        raise RuntimeError(
            'backend="keops" found no GPU. Install the CUDA toolkit, with nvrtc and its headers, '
            'and point CUDA_PATH to it. backend="auto" needs neither.'
        )
    with build_lock(), redirect_stdout(printed := io.StringIO()):
        library()
        try:
            yield
        except Exception as error:
            error.add_note(printed.getvalue())  # it prints its compiler's errors
            raise
    _built.add(variant)


def _finish(problem: Problem) -> Solution:
    return ascend(problem, LazyKernel(problem.target))


def solve(problem: Problem) -> Solution:
    """Solve on any device, in memory linear in the points."""
    problem = problem.weighty()
    with building(problem):
        return _finish(warmed(problem, _finish, on_keops=True))
