"""First-order gradients in the data's units: quickly where that is safe, patiently elsewhere."""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.constants import (
    BACKWARD_TOLERANCE_FACTOR,
    FALLBACK_ERROR_FACTOR,
    MAX_DIFFERENTIABLE_RADIUS,
    TOLERANCE_FLOOR_FACTOR,
)
from ...kernels.interface import Inputs
from ..method import Gradients, Pair
from ..settings import AnySettings, Settings
from ..standardising import Pull, Standardised
from . import adjoint, backends
from .precision import delicate, in_float64, passing_over, problem_of
from .problem import Problem
from .settling import settle
from .tiles import maps_at


def polish_tol(settings: AnySettings, dtype: torch.dtype) -> float:
    """The tolerance to which the backward pass takes the forward pass's potentials."""
    return min(
        max(
            settings.tol * BACKWARD_TOLERANCE_FACTOR,
            TOLERANCE_FLOOR_FACTOR * torch.finfo(dtype).eps,
        ),
        settings.tol,
    )


def pull_back(
    pair: Pair, settings: Settings, potentials: Tensor, slope: Tensor, wanted: Inputs[bool]
) -> Gradients:
    """Carry a gradient at the maps back, from the forward pass's float64 potentials."""
    dtype, fragile = slope.dtype, delicate(pair, settings)
    problem = passing_over(problem_of(pair, settings), fragile)
    problem = replace(problem, tol=polish_tol(settings, dtype), warm=potentials.to(dtype))
    solution = backends.solve(settings.backend, problem)
    found = backends.pull_back(settings.backend, problem, solution, slope, wanted)
    gradients = in_data_units(pair, problem, found, wanted)
    doubted = found.doubt > FALLBACK_ERROR_FACTOR * settings.tol
    doubted = doubted if fragile is None else doubted | fragile
    if not doubted.any():
        return Gradients(gradients)

    rows = doubted.nonzero()[:, 0]
    start = solution.potentials.double()
    start = start if fragile is None else torch.where(fragile[:, None], potentials, start)
    better = _patiently(in_float64(pair, rows), settings, start[rows], slope[rows].double(), wanted)
    for quick, settled in zip(gradients, better.inputs, strict=True):
        if quick is not None and settled is not None:
            quick[rows] = settled.to(quick.dtype)
    assert better.short is not None
    return Gradients(gradients, torch.zeros_like(doubted).index_copy_(0, rows, better.short))


def settled_sides(
    pair: Pair, problem: Problem, potentials: Tensor, wanted: Inputs[bool]
) -> tuple[list[Tensor], Tensor]:
    """Settled potentials, on each side of any kink, and the rows that fell short."""
    weak_links = adjoint.weak_links_matter(wanted)
    first, short = settle(problem, potentials, 1, weak_links)
    short |= pair.target.standard.extent > MAX_DIFFERENTIABLE_RADIUS
    if not weak_links:
        return [first], short
    second, also = settle(problem, first, -1, weak_links)
    alike = (first - second).abs().max() < 1e-3 * problem.epsilon
    return [(first + second) / 2] if alike else [first, second], short | also


def _patiently(
    pair: Pair, settings: Settings, potentials: Tensor, slope: Tensor, wanted: Inputs[bool]
) -> Gradients:
    problem = problem_of(pair, settings)
    sides, short = settled_sides(pair, problem, potentials, wanted)
    each = [adjoint.pull_back(problem, x, maps_at(problem, x), slope, wanted) for x in sides]
    mean = adjoint.Adjoint(*(torch.stack(field).mean(0) for field in zip(*each, strict=True)))
    return Gradients(in_data_units(pair, problem, mean, wanted), short | mean.doubt.isinf())


def _before_drawing_in(side: Standardised, gradient: Tensor, warmth: Tensor) -> tuple[Tensor, Pull]:
    """The gradients by a side's standard points, and by its units.

    Its scale acts as epsilon does. Its centre acts only if some points were drawn in.
    """
    if side.factors is None or gradient.numel() == 0:
        return gradient, Pull(warmth)
    drawn_in = side.drawn_in(gradient)
    return drawn_in, Pull(warmth, (gradient - drawn_in).sum(2, keepdim=True))


def in_data_units(
    pair: Pair, problem: Problem, found: adjoint.Adjoint, wanted: Inputs[bool]
) -> Inputs[Tensor | None]:
    """The map is ``scale * T(points / scale)``, so the scale cancels for the target's points."""
    target, reference = pair.target.standard, pair.reference.standard
    points = weights = reference_points = reference_weights = blur = None
    by_points, pull = _before_drawing_in(problem.target, found.points, found.warmth)
    by_reference, reference_pull = _before_drawing_in(
        problem.reference, found.reference_points, found.warmth
    )
    scale = target.scale[:, 0]
    if wanted.blur:
        blur = (found.warmth * scale)[:, 0] * (2 / problem.blur)
    if wanted.weights:
        weights = target.marking_weightless().pull_back_weights(found.weights, pull) * scale
    if wanted.points:
        points = target.pull_back_points(by_points, pull).add_(found.carried).mT
    if wanted.reference_weights:
        reference_weights = reference.pull_back_weights(found.reference_weights, reference_pull)
        reference_weights *= scale
    if wanted.reference_points:
        # Points that all coincide have an endless slope, so they are given one of ordinary size.
        unit = reference.scale.where(reference.extent[:, None, None] > 0, 1)
        reference_points = (
            reference.pull_back_points(by_reference, reference_pull).mul_(target.scale / unit).mT
        )
    return Inputs(points, weights, reference_points, reference_weights, blur)
