"""The nearest-subspace head."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..measures.conversion import tensors
from ..measures.hosting import on_host
from ..measures.numerics import or_one, scattered
from ..measures.precision import full_precision
from ..measures.validation import check_classes, check_counts
from .closed_form import ClosedForm, at_least_float32, centred
from .fitted import Fitted
from .heads import NEVER
from .moments.rows import Rows
from .moments.spectrum import Spectrum

POWERS = -6, -1, 11  # of ten: the softnesses that "auto" tries, as for `linspace`
UNTESTED = 1e-3  # the softness if no class has two samples; it then changes no prediction
PROBES = 2048  # samples that are left out in turn
FAINT = 0.02  # of k; a direction with less variance would count too little to keep
RANK = 512  # the most directions that are kept for a class
SHARPNESS = 8.0
LOUDEST = 4.0  # times the variance that four fifths of the features stay within


class _Span(NamedTuple):
    """One class."""

    centre: Tensor
    variances: Tensor  # (r,), rising
    directions: Tensor  # (r, features)

    def distances(self, x: Tensor, own: Tensor, count: int, k: Tensor) -> Tensor:
        """Squared, over each ``k``. Its ``own`` among the samples ``x`` are each left out of it.

        That changes the covariance by one outer product, so Sherman and Morrison's formula holds.
        """
        x, growth = x - self.centre, count / max(count - 1, 1)
        along, variances = (x @ self.directions.T).square(), self.variances[:, None]
        across = (x.square().sum(1) - along.sum(1)).clamp_min(0)[:, None] / k
        share = (across + along @ (growth * variances + k).reciprocal()) * growth
        left_out = growth * share / (1 - share / max(count - 1, 1)).clamp_min(1e-12)
        return left_out.where(own[:, None], across + along @ (variances + k).reciprocal())


def _best(distances: Tensor, own: Tensor, rows: Rows) -> Tensor:
    """Which ``k`` has the fewest errors, softly counted, in ``(probes, classes, k)``."""
    logs = distances.add(1e-9).log()
    margins = logs.masked_fill(own[..., None], torch.inf).amin(1) - logs[own]
    return rows.total((-2 * SHARPNESS * margins).sigmoid().sum(0)).argmin()


def _units(variances: Tensor, mean: Tensor) -> Tensor:
    """Units in which the total variance is 1. A feature far above most sinks to their median."""
    varying = variances[variances > (1e-5 * mean).square()]
    factors = torch.ones_like(variances)
    if len(varying):
        excess = variances / (LOUDEST * varying.quantile(0.8, interpolation="higher"))
        factors = excess.square().minimum(variances / varying.median()).clamp_min(1)
    return (factors * or_one((variances / factors).sum())).sqrt()


class NearestSubspace(ClosedForm, Fitted):
    """Score each class by the distance to the subspace that its samples span, about their mean.

    Shifts, scalings and other smooth changes of a measure move its embedding along a few
    directions, so a few samples span much of a class. One is enough. The subspace is soft: along
    a direction in which the class has variance ``v``, a share ``v / (v + k)`` of the squared
    distance is forgiven. The score is ``-8 log(1 + distance^2 / k)``, so its softmax is a rough
    probability. A class without samples is never predicted.

    Give it embeddings as they are, not standardised, since it relies on their distances. Only
    features that vary far more than most, such as masses, are scaled down.

    Args:
        in_features: The length of an embedding.
        num_classes: The number of classes. Labels are ``(B,)``, in ``range(num_classes)``.
        softness: ``k``, as a share of the training features' total variance. ``"auto"`` takes
            the one with the least leave-one-out error.

    Example:
        >>> x = torch.tensor([[0.0, 0.0], [1.0, 0.0], [8.0, 2.0]])
        >>> head = NearestSubspace(2, 2).fit(x, torch.tensor([0, 0, 1]))
        >>> head(torch.tensor([[9.0, 0.0], [7.0, 2.0]])).argmax(1)
        tensor([0, 1])
    """

    # Features are taken from `mean`, in units of the root of k. `weight` holds the classes' means.
    unit: Tensor
    axes: Tensor  # (all classes' directions, in_features), each times the root of its share
    owners: Tensor  # the class of each
    _shaped_by_each_fit = "axes", "owners"

    def __init__(self, in_features: int, num_classes: int, softness: float | str = "auto") -> None:
        super().__init__()
        check_counts(in_features=in_features, num_classes=num_classes)
        if softness != "auto" and (isinstance(softness, str) or not 1e-6 <= softness < math.inf):
            raise ValueError(f'softness must be "auto" or a number from 1e-6 up, not {softness!r}.')
        self.in_features, self.out_features, self.softness = in_features, num_classes, softness
        dtype = at_least_float32(torch.get_default_dtype())
        self.weight = nn.Parameter(torch.zeros(num_classes, in_features, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(num_classes, dtype=dtype))
        self.mean = nn.Buffer(torch.zeros(in_features, dtype=dtype))
        self.unit = nn.Buffer(torch.ones(in_features, dtype=dtype))
        self.axes = nn.Buffer(torch.zeros(0, in_features, dtype=dtype))
        self.owners = nn.Buffer(torch.zeros(0, dtype=torch.int64))

    def _check_labels(self, labels: Tensor | None) -> None:
        check_classes(labels, self.out_features)

    def _spans(self, rows: Rows, counts: Tensor) -> tuple[dict[int, _Span], Tensor]:
        """The classes that have samples, and the softness, from rows of total variance 1."""
        auto, spans, distances = isinstance(self.softness, str), {}, []
        tried = torch.logspace(*POWERS, dtype=torch.float64, device=rows.device)
        tested = (counts[rows.labels.long()] > 1).nonzero()[:, 0].cpu()
        tested = tested[scattered(len(tested), tested.device).argsort()]
        probes, labels = rows.at(tested[: min(PROBES, 2**24 // rows.width + 16) * auto])
        for label in counts.nonzero()[:, 0].tolist():
            own, centre = centred(rows.labelled(label))
            span = _Span(centre, *Spectrum(own).leading(1e-12))
            distances.append(span.distances(probes, labels == label, own.count, tried))
            spans[label] = _Span(centre, span.variances[-RANK:], span.directions[-RANK:].clone())
        if not auto or counts.max() == 1:
            return spans, tried.new_tensor(UNTESTED if auto else self.softness)
        is_own = labels[:, None] == counts.nonzero()[:, 0]
        return spans, tried[_best(torch.stack(distances, 1), is_own, rows)]

    def fit_rows(self, rows: Rows) -> None:
        """See :class:`ClosedForm`."""
        rows, mean = centred(rows)
        spread = _units(rows.mean(lambda x, _: x.square_().sum(0), rows.width), mean)
        counts = rows.total(rows.labels.long().bincount(minlength=self.out_features).double())
        spans, k = self._spans(rows.then(lambda x, _: x.div_(spread)), counts)
        centres, axes, owners, unit = rows.zeros(*self.weight.shape), [], [], spread * k.sqrt()
        for label, (centre, variances, directions) in spans.items():
            centres[label], kept = centre / k.sqrt(), variances > FAINT * k
            axes.append((directions * (variances / (variances + k)).sqrt()[:, None])[kept])
            owners += [label] * len(axes[-1])
        device = rows.device if self.weight.is_cpu else self.weight.device
        dtype = torch.promote_types(rows.dtype, self.weight.dtype)
        found = {"weight": centres, "bias": NEVER * (counts == 0), "mean": mean, "unit": unit}
        found = {k: x.to(device, dtype) for k, x in (found | {"axes": torch.cat(axes)}).items()}
        self._store(**found, owners=torch.tensor(owners, dtype=torch.int64, device=device))

    @on_host
    def forward(self, features: Tensor) -> Tensor:
        """Scores ``(B, num_classes)``, of which the highest is the nearest class's."""
        features = tensors(features)
        if features.shape[-1:] != self.mean.shape:
            raise ValueError(
                f"features must have shape (B, {self.in_features}), not {tuple(features.shape)}."
            )
        x, centres = ((features - self.mean) / self.unit).to(self.weight.dtype), self.weight
        with full_precision(x.device):
            squares = x.square().sum(-1, keepdim=True) - 2 * x @ centres.T + centres.square().sum(1)
            along = x @ self.axes.T - torch.linalg.vecdot(self.axes, centres[self.owners])
        squares = squares.index_add(-1, self.owners, along.square(), alpha=-1)
        return self._output(self.bias - SHARPNESS * squares.clamp_min(0).log1p())

    def extra_repr(self) -> str:
        """Its sizes."""
        return f"in_features={self.in_features}, num_classes={self.out_features}"
