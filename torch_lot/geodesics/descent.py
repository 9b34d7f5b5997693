"""The loop of the paper's Algorithm 1, for one component."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..measures.numerics import or_one
from ..solvers.exact.matching import Match, Matcher
from .constraints import constrain, orthogonal
from .curve import Curve, Nearest, refine

# Iterations of L-BFGS between two rounds of plans, and the share of their move that is taken.
# Long moves lengthen the curve until projecting spoils them; plain gradient steps then still gain.
EFFORTS = [(10, 1.0), (3, 1.0), (1, 1.0), (1, 0.5), (1, 0.2)]


def objective(matcher: Matcher, curve: Curve, match: Match, penalty: float | Tensor) -> Tensor:
    """The mean cost of fixed plans at their best times, plus ``penalty * Omega``, for autograd."""
    with torch.no_grad():  # the cost is stationary in the best times
        times = curve.nearest(match.maps)
    return matcher.cost(match, curve.at(times)).mean() + penalty * curve.misalignment()


def _minimise(
    matcher: Matcher,
    curve: Curve,
    match: Match,
    basis: Tensor,
    penalty: float,
    unit: float,
    iterations: int,
) -> Tensor:
    """Steps 5 and 6: the fields ``(2, m, d)`` after some gradient steps with the plans fixed."""
    # In these coordinates autograd's gradient is that of L2(b), and has no units.
    scale = unit / or_one(curve.weights).sqrt()[:, None]
    free = (torch.stack([curve.v1, curve.v2]) / scale).requires_grad_()
    optimiser = torch.optim.LBFGS(
        [free], max_iter=iterations, max_eval=2 * iterations + 2, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        v1, v2 = orthogonal(curve, free * scale, basis)
        value = objective(matcher, curve._replace(v1=v1, v2=v2), match, penalty) / unit**2
        value.backward()
        return value

    optimiser.step(loss)
    return free.detach() * scale


def descend(
    batches: Iterator[Matcher],
    starts: list[Curve],
    basis: Tensor,
    penalty: float,
    unit: float,
    tol: float,
) -> Iterator[tuple[Curve, float]]:
    """Yield the best of the starts, then a curve for each step, each with its batch's residual.

    A step is kept if it lowers the objective and leaves the residual no higher than the start's;
    when one gains little or nothing, the next is shorter.

    Args:
        batches: The data. If it fits one batch, that same matcher every time.
        starts: Feasible curves.
        basis: ``(k, m, d)``, orthonormal, spanning the earlier components.
        penalty: The weight of ``Omega``.
        unit: A length typical of the data's variation.
        tol: The relative gain that counts as little.
    """

    def locate(curve: Curve) -> Nearest:
        first = refine(matcher, curve, curve.nearest(tangent), nearby=False)
        return refine(matcher, curve, first.times)

    def value(curve: Curve, place: Nearest) -> float:
        return (place.costs.mean() + penalty * curve.misalignment()).item()

    matcher, level, seen = next(batches), 0, 1
    tangent = matcher.match(starts[0].centre[None], nearby=False).maps
    curve, place = min(((each, locate(each)) for each in starts), key=lambda x: x[1].costs.mean())
    ceiling = place.costs.mean()
    yield curve, ceiling.item()
    while level < len(EFFORTS):
        iterations, rate = EFFORTS[level]
        goal = _minimise(matcher, curve, place.match, basis, penalty, unit, iterations)
        # A batch's share of the step falls as more are seen, which averages out their noise.
        v1, v2 = torch.stack([curve.v1, curve.v2]).lerp(goal, rate / seen)
        trial = constrain(curve._replace(v1=v1, v2=v2), basis)
        moved = refine(matcher, trial, trial.nearest(place.match.maps))
        before, after = value(curve, place), value(trial, moved)
        if kept := after < before and moved.costs.mean() <= ceiling:
            curve, place = trial, moved
        level += not (kept and after < before * (1 - tol))
        yield curve, place.costs.mean().item()
        if (following := next(batches)) is not matcher:
            matcher, seen = following, seen + 1
            tangent = matcher.match(curve.centre[None]).maps
            place = locate(curve)
            ceiling = place.costs.mean()
