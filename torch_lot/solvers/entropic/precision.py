"""Which rows float32 cannot resolve, and how they are taken out to be solved in float64."""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.constants import MAX_FLOAT32_LOGIT, MAX_UNCOMPRESSED_RADIUS
from ..method import Pair, Side
from ..settings import AnySettings, Settings
from ..standardising import standardise
from ..standardising.squashing import squashed
from .problem import Problem


def widest(settings: AnySettings, dtype: torch.dtype) -> float:
    """The largest product of two extents that a precision resolves as they are."""
    return (
        MAX_UNCOMPRESSED_RADIUS
        if dtype == torch.float64
        else min(MAX_FLOAT32_LOGIT * settings.blur**2, MAX_UNCOMPRESSED_RADIUS)
    )


def delicate(pair: Pair, settings: Settings) -> Tensor | None:
    """The rows ``(b,)`` that need float64 or squashing, or None if there are none."""
    target, reference = pair.target.standard, pair.reference.standard
    if target.points.dtype == torch.float64:
        return None
    rows = target.extent * reference.extent > widest(settings, torch.float32)
    return rows if rows.any() else None


def problem_of(pair: Pair, settings: Settings) -> Problem:
    """What the back ends are to solve."""
    target, reference = pair.target.standard, pair.reference.standard
    options = settings.blur, settings.tol, settings.max_iter
    precise = target.points.dtype == torch.float64
    if precise and any(
        (side.extent > MAX_UNCOMPRESSED_RADIUS).any() for side in (target, reference)
    ):
        target, reference = squashed(target), squashed(reference)
    return Problem(target, reference, *options)


def passing_over(problem: Problem, rows: Tensor | None) -> Problem:
    """The problem, with some rows marked as not to be solved."""
    if rows is None:
        return problem
    return replace(problem, target=problem.target._replace(usable=problem.target.usable & ~rows))


def in_float64(pair: Pair, rows: Tensor | slice = slice(None)) -> Pair:
    """Some rows of a pair, standardised anew from the points as they were given."""
    blocks = pair.target.block.select(rows), pair.reference.block.select(rows)
    target, reference = (standardise(x.points, x.weights, torch.float64) for x in blocks)
    return Pair(Side(blocks[0], target), Side(blocks[1], reference.tidied()), pair.number)
