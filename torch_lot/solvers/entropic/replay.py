"""The entropic map in plain torch, from settled potentials, for autograd to differentiate freely.

The potentials are constants. Each Newton step from them, with the Laplacian held fixed, makes the
map's derivatives right to one more order.
"""

from functools import partial

import torch
from torch import Tensor

from ...kernels.interface import Inputs
from ...measures.numerics import or_one
from ..method import Pair, Replay
from ..settings import Settings
from ..standardising import standardised_again
from .gradients import settled_sides
from .laplacian import LARGEST_FACTORED, Laplacian
from .precision import in_float64, problem_of
from .problem import Problem
from .tiles import Tiles

LARGEST = 2**24  # pairs of points in one problem; autograd holds some dozens of such matrices


def check_size(count: int, size: int) -> None:
    """Refuse a problem whose dense matrices would not fit."""
    widest = LARGEST_FACTORED[torch.float64]
    if count * size > LARGEST or size > widest:
        raise ValueError(
            f"Forward mode and second derivatives take at most {LARGEST:,} pairs of points and "
            f"{widest:,} reference points, not {count:,} x {size:,}. Use fewer points; the "
            "backward pass has no such limit."
        )


def replay(
    pair: Pair, settings: Settings, potentials: Tensor, order: int, involved: Inputs[bool]
) -> Replay:
    """See :meth:`torch_lot.solvers.method.Method.replay`."""
    pair = in_float64(pair)
    problem = problem_of(pair, settings)
    sides, short = settled_sides(pair, problem, potentials, involved)
    return Replay(partial(_maps, pair, problem, sides, order), short)


def _maps(
    pair: Pair, problem: Problem, sides: list[Tensor], order: int, inputs: Inputs[Tensor]
) -> Tensor:
    target, reference = pair.target.standard, pair.reference.standard
    positions = (inputs.points.mT - target.centre) / target.scale
    starts = (inputs.reference_points.mT - reference.centre) / reference.scale
    x, a = standardised_again(positions, inputs.weights, target.marking_weightless().outliers)
    y, b = standardised_again(
        starts * reference.weights[:, None].sign(), inputs.reference_weights, reference.outliers
    )
    x, y = problem.target.drawn_in(x), problem.reference.drawn_in(y)
    scores = y.mT @ x / inputs.blur.square()[:, None, None]
    a, b = (a * target.usable[:, None])[..., None], b[..., None]
    maps = []
    for potentials in sides:
        tiles = Tiles.of_solution(problem, potentials)
        solve, logits = Laplacian.of(tiles, reference.weights).solver(), tiles.logits
        shares = (scores + logits).softmax(1)
        left = (b - shares @ a).detach()  # the tilt, which the steps must not undo
        for _ in range(order):
            logits = logits + solve((b - shares @ a - left) * target.usable[:, None, None])[0]
            shares = (scores + logits).softmax(1)
        maps.append(shares @ (a * positions.mT) / or_one(shares @ a))
    return target.restore(torch.stack(maps).mean(0))
