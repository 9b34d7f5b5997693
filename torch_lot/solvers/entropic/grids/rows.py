"""Solve and differentiate the rows of a pair that lie on grids, one at a time on all threads."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ....kernels.interface import Inputs
from ...method import Gradients, Pair
from ...settings import Settings
from .. import forward, gradients
from ..adjoint import Adjoint, weak_links_matter
from ..problem import Problem, Solution
from . import adjoint, solving
from .kernel import Coupling
from .placing import Placed, is_large, is_possible, place

SETTLED, FINEST = 1e-6, 1e-12  # the error for gradients by weights: a share of tol, and its least


def placed_reference(pair: Pair, settings: Settings, backward: bool = False) -> Placed | None:
    """The pair's reference on its grid, if this solver is for it."""
    standard = pair.reference.standard
    _, dim, size = standard.points.shape
    if not is_possible(settings, size, dim) or len(standard.usable) > 1:
        return None
    count, size = (int(side.standard.weights.count_nonzero(1).max()) for side in pair[:2])
    suits = standard.usable and is_large(count, size, backward)
    return place(pair.reference, 0) if suits else None


def _each(pair: Pair, whole: bool) -> Iterator[tuple[int, Pair, Placed | None]]:
    """The usable rows. The others are named by the caller, and hold zeros."""
    for row in pair.target.standard.usable.nonzero()[:, 0].tolist():
        yield row, pair._replace(target=pair.target.row(row)), place(pair.target, row, whole)


def _problem(pair: Pair, settings: Settings, tol: float) -> Problem:
    return Problem(
        pair.target.standard, pair.reference.standard, settings.blur, tol, settings.max_iter
    )


def _half_squares(pair: Pair) -> Tensor:
    """A memo's potential is for the scores ``<x, y>``, and a coupling's for ``-|x - y|^2 / 2``."""
    block, standard = pair.reference
    return ((block.points.mT.double() - standard.centre) / standard.scale).square_().sum(1) / 2


def solve(pair: Pair, reference: Placed, settings: Settings) -> Solution:
    """As :func:`..forward.solve`, which takes any row that is on no grid."""
    problem = _problem(pair, settings, settings.tol)
    found = Solution(*(each.zero_() for each in problem.blank_solution()))
    found = found._replace(potentials=found.potentials.double())
    goals, dtype, squares = problem.schedule()[1].tolist(), found.maps.dtype, _half_squares(pair)
    for row, own, target in _each(pair, whole=False):
        if target is None:
            solution = forward.solve(own, settings)
        else:
            sides = target.image, reference.image
            coupling, potential, error, count = solving.solve(
                *sides, settings.blur, dtype, goals[row], settings.max_iter
            )
            coupling.fix(potential)
            maps = coupling.at_reference(target.image.lattice.points(potential.device))
            maps = own.target.standard.restore(reference.gathered(maps).T[None])
            memo = reference.gathered(potential[None]) * problem.epsilon - squares
            solution = Solution(maps, memo, error, count)
        for field, values in zip(found, solution, strict=True):
            field[row] = values[0]
    return found


def _pull_back(
    pair: Pair,
    sides: tuple[Placed, Placed],
    settings: Settings,
    memo: Tensor,
    slope: Tensor,
    wanted: Inputs[bool],
) -> Gradients:
    (target, reference), dtype = sides, slope.dtype
    problem = _problem(pair, settings, gradients.polish_tol(settings, dtype))
    goal, terms = problem.schedule()[1].item(), dtype
    if weak_links_matter(wanted):  # as do faint pixels, which the tolerance all but ignores
        goal, terms = min(goal, max(SETTLED * settings.tol, FINEST)), torch.float64
    coupling = Coupling(target.image, reference.image, settings.blur, terms)
    weights = pair.reference.standard.weights.double()
    # A cell's potential is the mean of its points'. Cells without mass need none.
    sums = reference.spread(torch.cat([(memo + _half_squares(pair)) * weights, weights]))
    start = (sums[0] / sums[1] / problem.epsilon).nan_to_num_(0)
    near = solving.refine(coupling, start, goal, settings.max_iter)
    coupling.fix(near.potential)
    fields = adjoint.pull_back(
        coupling, near.potential, reference.spread(slope[0].T * weights.sign()), wanted
    )

    def by_point(side: Placed, field: Tensor | None, shares: Tensor | float = 1.0) -> Tensor:
        """Points that share a cell share its sums."""
        if field is None:
            return slope.new_empty(1, 0, 0)
        return (side.gathered(field) * shares)[None].to(dtype)

    own, others = (
        each.standard.weights / side.gathered(side.image.weights[None]).clamp_min(1e-300)
        for each, side in zip(pair[:2], sides, strict=True)
    )
    found = Adjoint(
        carried=by_point(target, fields.carried, own),
        points=by_point(target, fields.points, own),
        weights=by_point(target, fields.weights[None])[:, 0],
        reference_points=by_point(reference, fields.reference_points, others),
        reference_weights=by_point(reference, fields.reference_weights[None])[:, 0],
        warmth=fields.warmth.view(1, 1).to(dtype),
        doubt=slope.new_zeros(1),
    )
    short = (near.error > settings.tol) | fields.failed
    return Gradients(gradients.in_data_units(pair, problem, found, wanted), short)


def pull_back(
    pair: Pair,
    reference: Placed,
    settings: Settings,
    potentials: Tensor,
    slope: Tensor,
    wanted: Inputs[bool],
) -> Gradients:
    """As :func:`..gradients.pull_back`, which takes any row that is on no grid."""
    (rows, size, dim), count = slope.shape, pair.target.standard.weights.shape[1]
    shapes = (count, dim), (count,), (size, dim), (size,), ()
    totals = [
        slope.new_zeros(rows, *shape) if asked else None
        for shape, asked in zip(shapes, wanted, strict=True)
    ]
    short = slope.new_zeros(rows, dtype=torch.bool)
    for row, own, target in _each(pair, whole=wanted.weights):
        given = settings, potentials[row, None], slope[row, None], wanted
        if target is None:
            found = gradients.pull_back(own, *given)
        else:
            found = _pull_back(own, (target, reference), *given)
        for total, part in zip(totals, found.inputs, strict=True):
            if total is not None and part is not None:
                total[row] = part[0]
        short[row] = found.short is not None and bool(found.short)
    return Gradients(Inputs._make(totals), short)
