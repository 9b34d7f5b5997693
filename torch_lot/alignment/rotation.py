"""Turn centred measures to a reference, by transport and Procrustes's method in turn.

That finds a local optimum, so it starts from many orientations, on a few points, and goes on with
the best of them on more. The starts are relative to a measure's own axes, so they turn with it.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..embedding import inputs
from ..measures import Measures, Storage
from ..measures.blocks import blocks
from ..measures.numerics import normalise, or_one
from ..ops import dispatch
from ..solvers.exact.quantile import holders
from ..solvers.settings import Settings


class Round(NamedTuple):
    """A stage of the search."""

    points: int  # the most of a measure's that it uses
    blur: float
    steps: int
    kept: int  # orientations that go on to the next


ROUNDS = Round(128, 0.25, 6, 6), Round(512, 0.15, 6, 2), Round(2**14, 0.1, 24, 1)
SETTLED = 1e-4  # radians
TIES = 2e-3, 1e-3  # of the covariance
LONGEST_STEP = 0.4
BOLDEST = 12  # times Procrustes's own step


def _cube_turns(dim: int) -> Tensor:
    """Rotations that leave none far from them: eighths of a turn, or a cube's on three axes."""
    if dim == 2:
        quarter = torch.tensor([[0.0, -1.0], [1.0, 0.0]], dtype=torch.float64)
        return (torch.arange(8)[:, None, None] * quarter * math.pi / 4).matrix_exp()
    first, eye = min(dim, 3), torch.eye(dim, dtype=torch.float64)
    turns = [
        eye[[*order, *range(first, dim)]] * eye.new_tensor([*signs, *[1] * (dim - first)])
        for order in itertools.permutations(range(first))
        for signs in itertools.product((1, -1), repeat=first)
    ]
    proper = torch.stack([turn for turn in turns if turn.det() > 0])
    if dim == 1:
        return proper
    # To a shape with a cube's symmetry those are all one start, so a second set lies between them.
    twist = pad(eye.new_tensor([[0, -0.5, 0.3], [0.5, 0, -0.4], [-0.3, 0.4, 0]]), (0, dim - 3) * 2)
    return torch.cat([proper, twist.matrix_exp() @ proper])


def _proper(matrices: Tensor, handedness: Tensor) -> Tensor:
    """With the last column turned round where ``handedness`` is negative."""
    last = matrices[..., -1:] * torch.where(handedness < 0, -1, 1)[..., None, None]
    return torch.cat([matrices[..., :-1], last], -1)


def _axes(points: Tensor, weights: Tensor) -> Tensor:
    """Principal axes ``(b, d, d)`` as columns, longest first, each pointing the way of its skew."""
    covariance = (points * weights[..., None]).mT @ points
    size = covariance.flatten(1).norm(dim=1)[:, None, None]
    rest = points * weights.sign()[..., None]
    for share in TIES:  # the farthest points settle axes that are alike, as a cube's are
        farthest = rest.take_along_dim(rest.norm(dim=2, keepdim=True).argmax(1, keepdim=True), 1)
        farthest = farthest / or_one(farthest.norm(dim=2, keepdim=True))
        covariance = covariance + share * size * (farthest.mT @ farthest)
        rest = rest - rest @ farthest.mT @ farthest
    axes = torch.linalg.eigh(covariance).eigenvectors.flip(2)
    axes = axes * torch.where(weights[:, None] @ (points @ axes) ** 3 < 0, -1, 1)
    return _proper(axes, axes.det())


def _thinned(points: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """At most ``count`` points, chosen by their radii, which no turn or reordering changes."""
    if points.shape[1] <= count:
        return points, weights
    order = points.norm(dim=2).argsort()
    levels = (torch.arange(count).to(weights) + 0.5) / count
    chosen = order.gather(1, holders(weights.gather(1, order).cumsum(1), levels))
    return points.take_along_dim(chosen[..., None], 1), weights.new_ones(len(weights), count)


def _agreement(points: Tensor, weights: Tensor, reference: Storage, blur: float) -> Tensor:
    """``sum_j b_j y_j T_j^T`` for the maps ``T``. The larger its trace, the cheaper the plan."""
    measures, settings = Measures(points.float(), weights), Settings(blur, on_empty="zeros")
    maps = dispatch.solve(inputs.make_map_arguments(measures, reference, settings)).values[:, 0]
    return (reference.points * reference.weights[..., None]).mT @ maps.double()


def _climbed(
    points: Tensor, weights: Tensor, turns: Tensor, reference: Storage, stage: Round
) -> tuple[Tensor, Tensor]:
    """Improve each measure's turns ``(b, k, d, d)``; return them, with their scores ``(b, k)``.

    Procrustes's step falls far short on a roundish shape, so it is stretched by the secant rule.
    """
    shape, turns = turns.shape, turns.flatten(0, 1).clone()
    scores, last = turns.new_zeros(len(turns)), torch.zeros_like(turns)
    boldness, going = torch.ones_like(scores), torch.arange(len(turns), device=turns.device)
    for number in range(stage.steps):
        rows = going // shape[1]
        agreement = _agreement(points[rows] @ turns[going].mT, weights[rows], reference, stage.blur)
        left, _, right = torch.linalg.svd(agreement)
        best = _proper(left, (left @ right).det()) @ right
        scores[going], step = (best * agreement).sum((1, 2)), (best - best.mT) / 2
        if number:
            shrunk = 1 - (step * last[going]).sum((1, 2)) / last[going].square().sum((1, 2))
            boldness[going] = (boldness[going] / shrunk.clamp_min(0.25)).clamp(1, BOLDEST)
        angles = step.flatten(1).norm(dim=1) / 2**0.5
        boldness[going] = boldness[going].minimum((LONGEST_STEP / angles).clamp_min(1))
        turns[going] = (boldness[going, None, None] * step).matrix_exp() @ turns[going]
        last[going] = step
        if not len(going := going[angles > SETTLED]):
            break
    return turns.view(shape), scores.view(shape[:2])


def _search(points: Tensor, weights: Tensor, reference: Storage, starts: Tensor) -> Tensor:
    turns = starts @ _axes(points, weights).mT[:, None]
    for stage in ROUNDS:
        turns, scores = _climbed(*_thinned(points, weights, stage.points), turns, reference, stage)
        best = scores.topk(min(stage.kept, scores.shape[1])).indices
        turns = turns.take_along_dim(best[..., None, None], 1)
    return turns[:, 0]


@torch.no_grad()
def rotations(samples: Storage, reference: Measures, reflections: bool) -> Tensor:
    """The matrices ``(B, d, d)`` that turn centred samples to one reference."""
    dim, reference = reference.dim, reference.to(samples.points.device, torch.float64)
    y = reference.points - reference.weights @ reference.points
    y = y / or_one(y.abs().amax())
    starts = _cube_turns(dim).to(y.device)
    if reflections:
        starts = torch.cat([starts, _proper(starts, -starts.det())])
    starts, found = _axes(y, reference.weights) @ starts, y.new_empty(samples.rows(), dim, dim)
    for block in blocks(samples, ROUNDS[1].points, features=8 * dim + dim**2):
        _, points, weights, *_ = block.weighty()
        weights, points = normalise(weights)[0], points.double() * (weights != 0)[..., None]
        points = points / or_one(points.abs().amax((1, 2), keepdim=True))
        found[block.rows] = _search(points, weights, Storage(y, reference.weights, None), starts)
    return found
