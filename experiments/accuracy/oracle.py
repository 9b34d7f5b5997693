"""The entropic map and its gradients on dense float64 matrices, sharing no code with the solvers.

It anneals with Newton steps until rounding is all that is left, and differentiates by autograd
through some more steps.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """One problem, or its gradients."""

    points: Tensor  # (n, d)
    weights: Tensor  # (n,)
    reference_points: Tensor  # (m, d)
    reference_weights: Tensor  # (m,)
    blur: Tensor  # ()


def bulk(points: Tensor, weights: Tensor) -> Tensor:
    """Which points are within 100 times the radius that holds nine tenths of the mass."""
    near = torch.ones_like(weights)
    for _ in range(4):
        radii = (points - (weights * near) @ points / (weights @ near)).norm(dim=1)
        order = radii.argsort()
        radius = radii[order][weights[order].cumsum(0) >= 0.9 - 1e-6][0]
        near = (radii <= radius).double()
    return (radii <= 100 * radius) | (radius < 1e-12)


def standard(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The centred points over their scale, which is held fixed there; and the scale."""
    counted = weights * bulk(points.detach(), weights.detach())
    centred = points - counted @ points / counted.sum()
    scale = counted @ centred.norm(dim=1) / counted.sum()
    return centred / scale.detach(), scale


def drawn_in(points: Tensor, weights: Tensor) -> Tensor:
    """For the cost, points beyond a gap in the radii are halved until it is under 2,048-fold."""
    radii, factors = points.detach().norm(dim=1).clamp_min(1), torch.ones_like(weights)
    ordered = [1.0, *sorted(radii[weights > 0].tolist())]
    for inner, outer in pairwise(ordered):
        if outer >= 2048 * inner:
            factors[radii >= outer] /= 2 ** (math.floor(math.log2(outer / inner)) - 10)
    return points * factors[:, None]


def links(shares: Tensor, weights: Tensor) -> Tensor:
    """The mass ``(m, m)`` that could go to either of two reference points."""
    return ((shares * weights[:, None]).T @ shares).fill_diagonal_(0)


def newton_step(shares: Tensor, a: Tensor, damping: Tensor, residual: Tensor) -> Tensor:
    """The change of the logits that would remove a residual of the reference's marginal."""
    graph = links(shares, a)
    diagonal = graph.sum(1) + damping
    roots = diagonal.sqrt()
    return (
        torch.linalg.solve((diagonal.diag() - graph) / roots / roots[:, None], residual / roots)
        / roots
    )


def shares_at(products: Tensor, potential: Tensor, epsilon: Tensor | float) -> Tensor:
    """How each target point splits its mass."""
    return torch.threshold(((products + potential) / epsilon).softmax(1), 1e-100, 0)


def solve(products: Tensor, a: Tensor, b: Tensor, epsilon: float) -> Tensor:
    """The reference's potential. Each temperature starts from a line through the last two."""
    stages = int((products.abs().max() / epsilon).log2().clamp_min(0))
    potential = last = torch.zeros_like(b)
    for stage in range(stages, -1, -1):
        heat, before = epsilon * 2.0**stage, potential
        potential, last = potential + (potential - last) / 2, before
        for _ in range(3000):
            shares = shares_at(products, potential, heat)
            residual = b - a @ shares
            step = newton_step(shares, a, residual.abs() + 1e-14 * b, residual)
            step = step - b @ step
            potential = potential + heat * step
            if step.abs().max() < (0.1 if stage else 1e-5) or (residual.abs() < 3e-15 * b).all():
                break
    return potential


class Truth(NamedTuple):
    """What the oracle found."""

    maps: Tensor  # (m, d)
    gradients: Inputs
    links: Tensor  # (m, m)
    error: float  # of the marginal, in L1


def truth(given: Inputs, slope: Tensor) -> Truth:
    """The maps, and the gradients of ``<slope, sqrt(b) maps>``."""
    leaves = Inputs(*(each.detach().double().requires_grad_() for each in given))
    a, b = (w / w.sum() for w in (leaves.weights, leaves.reference_weights))
    (x, scale), (y, reference_scale) = (
        standard(leaves.points, a),
        standard(leaves.reference_points, b),
    )
    products, scales = drawn_in(x, a) @ drawn_in(y, b).T, scale * reference_scale
    epsilon = leaves.blur.square() * (scales / scales.detach())  # the scales' derivatives act here
    with torch.no_grad():
        potential = solve(products, a, b, epsilon.item())
    # Terms of one point alone change no plan. Without them, little cancels in the derivatives.
    reduced = ((products + potential) / epsilon).log_softmax(1).detach() * epsilon.detach()
    changes = products - products.detach()
    logits = (reduced + changes - changes.gather(1, reduced.argmax(1, keepdim=True))) / epsilon
    shares = logits.detach().softmax(1)
    residual = (b - a @ shares).detach()
    for _ in range(3):  # the first gives the derivative, and the others remove its rounding
        change = b - a @ logits.softmax(1) - residual
        logits = logits + newton_step(shares, a.detach(), 1e-15 * b.detach(), change)
    plan = logits.softmax(1) * a[:, None]
    maps = plan.T @ leaves.points / plan.sum(0)[:, None]
    gradients = torch.autograd.grad((maps * b.sqrt()[:, None] * slope).sum(), leaves)
    found = maps.detach(), Inputs(*gradients), links(shares, a).detach()
    return Truth(*found, residual.abs().sum().item())
