"""References that are fitted to data, from a seeded sample of bounded size."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..kernels.constants import MAX_UNCOMPRESSED_RADIUS
from ..measures import Measures, MeasuresLike, as_measures
from ..measures.blocks import blocks
from ..measures.hosting import on_host
from ..measures.numerics import normalise, or_one
from ..measures.validation import check_counts, check_measures
from ..solvers.exact.matching import Matcher
from ..solvers.standardising import tensors
from ..solvers.standardising.squashing import squashed
from .fixed import gaussian

POINTS_PER_CELL = 128  # drawn from the data for each point of the reference
FIRST_SAMPLE = 64  # measures on which a barycenter takes its first, long steps


def checked(data: MeasuresLike, **counts: int) -> Measures:
    """Data that a reference can be fitted to."""
    check_counts(**counts)
    measures = as_measures(data).detach()
    if len(measures) == 0:
        raise ValueError("A reference cannot be fitted to an empty batch.")
    check_measures(measures.storage)
    return measures


def draw(measures: Measures, count: int, generator: torch.Generator) -> Tensor:
    """``count`` points of each measure by its weights, stratified, as ``(B, count, d)``."""
    levels = torch.rand(len(measures), count, generator=generator, dtype=torch.float64)
    levels = ((levels + torch.arange(count)) / count).to(measures.device)
    drawn = levels.new_empty(len(measures), count, measures.dim)
    for block in blocks(measures.storage, count):
        mass = block.weights.double().cumsum(1)
        index = torch.searchsorted(mass / mass[:, -1:], levels[block.rows], right=True)
        drawn[block.rows] = block.points.take_along_dim(index[..., None], 1).double()
    return drawn


def _clusters(points: Tensor, weights: Tensor, size: int, seed: int) -> tuple[Tensor, Tensor]:
    """The k-means centres of points ``(n, d)``, and the weight that each has."""
    from sklearn.cluster import KMeans

    # Beside a sentinel, rounding would hide all other distances.
    standard = tensors.standardise(points[None], weights[None], torch.float64)
    far = bool(standard.extent > MAX_UNCOMPRESSED_RADIUS)
    seen = squashed(standard).points[0].T if far else points
    model = KMeans(size, n_init=1, random_state=seed).fit(seen.numpy(), None, weights.numpy())
    labels, centres = torch.from_numpy(model.labels_), torch.from_numpy(model.cluster_centers_)
    totals = labels.bincount(weights, minlength=size)
    if far:
        sums = torch.zeros_like(centres).index_add_(0, labels, points * weights[:, None])
        centres = sums / or_one(totals)[:, None]
    return centres, totals


@on_host
def kmeans(data: MeasuresLike, size: int, *, samples: int = 1024, seed: int = 0) -> Measures:
    """The ``size`` k-means centres of the data's pooled mass, weighted by their shares of it.

    Every measure counts equally, whatever its size. Where the data has fewer distinct points
    than ``size``, some are repeated.

    Args:
        data: Any input that the layer accepts. Each channel counts as a measure.
        size: The number of points.
        samples: The greatest number of measures to look at.
        seed: Chooses those measures, and the start.
    """
    measures = checked(data, size=size, samples=samples)
    generator = torch.Generator().manual_seed(seed)
    chosen = measures[torch.randperm(len(measures), generator=generator)[:samples]]
    drawn = draw(chosen, -(-POINTS_PER_CELL * size // len(chosen)), generator)
    points, weights = drawn.flatten(0, 1).cpu().unique(dim=0, return_counts=True)
    if len(points) > size:
        points, weights = _clusters(points, weights.double(), size, seed)
    index = torch.arange(size) % len(points)
    weights = (weights.double() / index.bincount())[index]
    reference = Measures(points[index][None], normalise(weights[None])[0])
    return reference.to(measures.device, measures.dtype)


def thin(row: Measures, most: int, generator: torch.Generator) -> Measures:
    """One measure, or ``most`` points drawn from it if it has more."""
    small = (row.storage.weights > 0).sum() <= most
    return row if small else Measures(draw(row, most, generator))


def _barycenter(
    measures: Measures, shares: Tensor, size: int, generator: torch.Generator
) -> Tensor:
    """Move the support ``(1, m, d)`` to its maps' weighted mean until the cost stops falling."""
    if measures.storage.longest() > POINTS_PER_CELL * size:
        measures = Measures.cat([thin(row, POINTS_PER_CELL * size, generator) for row in measures])
    start = gaussian(size, measures.dim).to(measures.device)
    support, weights = start.points, start.weights[0]
    for count in sorted({min(FIRST_SAMPLE, len(measures)), len(measures)}):
        matcher, last = Matcher(measures[:count].storage, weights), torch.inf
        own = (shares[:count] / shares[:count].sum()).to(measures.device)
        for step in range(100):
            match = matcher.match(support, nearby=step > 2)
            support = torch.tensordot(own, match.maps, 1)[None]
            cost = (own @ matcher.cost(match, support)).item()
            if cost >= last * (1 - 3e-4):
                break
            last = cost
    return support


def _shares(weights: Tensor | Sequence[float] | None, measures: Measures) -> Tensor:
    if weights is None:
        return torch.ones(len(measures), dtype=torch.float64)
    if len(weights) != len(measures) or any(np.ndim(each) for each in weights[:1]):
        raise ValueError(
            f"weights must have one number for each row of {measures}. Give the weights of points "
            "in Measures."
        )
    shares = torch.as_tensor(weights, dtype=torch.float64).detach().cpu()
    if not (shares.isfinite() & (shares >= 0)).all():
        raise ValueError("weights must be finite, and none below 0.")
    return shares


def _sampled(shares: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The places of at most so many shuffled measures, and how much each of those counts."""
    if len(shares) <= most or (shares == shares[0]).all():
        return torch.arange(len(shares))[:most], shares[:most]
    levels = (torch.arange(most, dtype=torch.float64) + 0.5) / most * shares.sum()
    places, counts = torch.searchsorted(shares.cumsum(0), levels).unique(return_counts=True)
    return places, counts.double()


@on_host
def barycenter(
    data: MeasuresLike,
    size: int,
    labels: Tensor | None = None,
    *,
    weights: Tensor | Sequence[float] | None = None,
    samples: int = 1024,
    seed: int = 0,
) -> Measures:
    """The Wasserstein barycenter on ``size`` free points of equal weight, by exact transport.

    Args:
        data: Any input that the layer accepts. Each channel counts as a measure.
        size: The number of points.
        labels: A number for each measure. The result has a row for each label, in sorted order.
        weights: How much each measure counts among those of its label, in any units. Equally by
            default. Give the weights of points in ``Measures``.
        samples: The greatest number of measures to average, for each label. A measure with over
            128 points for each of the barycenter's is sampled too.
        seed: Chooses the samples.

    Example:
        >>> cloud = torch.tensor([[0.0], [1.0]])
        >>> barycenter([cloud, cloud + 4], size=2).points
        tensor([[[2.],
                 [3.]]])
    """
    measures = checked(data, size=size, samples=samples)
    generator = torch.Generator().manual_seed(seed)
    labels = torch.zeros(len(measures)) if labels is None else torch.as_tensor(labels).cpu()
    if labels.shape != (len(measures),):
        raise ValueError(
            f"labels of shape {tuple(labels.shape)} cannot go with {measures}: give one a row."
        )
    order = torch.randperm(len(measures), generator=generator)
    shares, supports = _shares(weights, measures)[order], []
    for label in labels.unique():
        rows = ((labels[order] == label) & (shares > 0)).nonzero()[:, 0]
        if not len(rows):
            raise ValueError(f"The weights are all 0{f' for label {label}' * bool(labels.any())}.")
        places, own = _sampled(shares[rows], samples)
        supports.append(_barycenter(measures[order[rows[places]]], own, size, generator))
    return Measures(torch.cat(supports).to(measures.dtype))
