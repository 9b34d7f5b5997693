"""The forward pass: a back end for most rows, float64 for some, and Newton steps for the last."""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.constants import MAX_UNCOMPRESSED_RADIUS, NEWTON_RESERVED_ITERATIONS
from ..method import Pair
from ..settings import AnySettings, Settings
from . import backends, settling
from .laplacian import LARGEST_FACTORED
from .precision import delicate, in_float64, passing_over, problem_of
from .problem import Solution
from .tiles import maps_at


def ascent_budget(settings: AnySettings, size: int) -> int:
    """The iterations that a back end may take, for a reference of ``size`` points."""
    reserved = (
        settings.max_iter >= 5 * NEWTON_RESERVED_ITERATIONS
        and size <= LARGEST_FACTORED[torch.float64]
    )
    return settings.max_iter - NEWTON_RESERVED_ITERATIONS * reserved


def solve(pair: Pair, settings: Settings) -> Solution:
    """A solution whose maps are in the data's units."""
    fragile = delicate(pair, settings)
    problem = passing_over(problem_of(pair, settings), fragile)
    problem = replace(problem, max_iter=ascent_budget(settings, problem.shape[2]))
    found = backends.solve(settings.backend, problem)
    maps = found.maps
    if problem.squashed:  # a back end's maps are made of the points that it was given
        drawn_in = (pair.target.standard.extent > MAX_UNCOMPRESSED_RADIUS)[:, None, None]
        maps = maps_at(problem, found.potentials).where(drawn_in, maps)
    found = found._replace(maps=pair.target.standard.restore(maps))
    if settings.max_iter > problem.max_iter and found.iterations.max() >= problem.max_iter:
        for row in (found.iterations >= problem.max_iter).nonzero():
            better = _by_newton(in_float64(pair, row), settings)
            if better.error < found.error[row]:
                found = _with_rows(found, row, better)
    if fragile is not None:
        rows = fragile.nonzero()[:, 0]
        found = _with_rows(found, rows, solve(in_float64(pair, rows), settings))
    return found


def _by_newton(pair: Pair, settings: Settings) -> Solution:
    found = settling.anneal(problem_of(pair, settings), NEWTON_RESERVED_ITERATIONS)
    return found._replace(maps=pair.target.standard.restore(found.maps))


def _with_rows(found: Solution, rows: Tensor, better: Solution) -> Solution:
    found = found._replace(potentials=found.potentials.double())
    for field, values in zip(found, better, strict=True):
        field[rows] = values.to(field.dtype)
    return found
