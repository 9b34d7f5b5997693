"""What follows an embedding: standardisation, and linear heads in closed form."""

import torch
from torch import Tensor, nn

from ..measures.hosting import on_host
from ..measures.numerics import or_one
from ..measures.validation import check_classes, check_targets
from .closed_form import ClosedForm, at_least_float32, centred, scales
from .moments.rows import Rows
from .moments.spectrum import Spectrum
from .precise import Precise

NEVER = -1e4  # the log prior of a class without samples; half precision holds it


class Standardize(ClosedForm, Precise):
    """Subtract each feature's mean and divide by its deviation, as found by :meth:`fit`.

    Attributes:
        mean, deviation: ``(features,)``. A classifier holds this module as ``standardize``.
    """

    deviation: Tensor
    _floor = 0.01

    def __init__(self, features: int) -> None:
        super().__init__()
        dtype = at_least_float32(torch.get_default_dtype())
        self.register_buffer("mean", torch.zeros(features, dtype=dtype))
        self.register_buffer("deviation", torch.ones_like(self.mean))

    def fit_rows(self, rows: Rows) -> None:
        """See :class:`ClosedForm`."""
        rows, mean = centred(rows)
        deviation = scales(rows, self._floor)
        wide = rows.total(rows.zeros() + (rows.dtype in (torch.float64, torch.int64, torch.int32)))
        dtype = torch.float64 if wide else self.mean.dtype
        with torch.inference_mode(False):
            device = rows.device if self.mean.is_cpu else self.mean.device
            self.mean = mean.to(device, dtype, copy=True)
            self.deviation = deviation.to(self.mean, copy=True)

    @on_host
    def forward(self, features: Tensor) -> Tensor:
        """Standardise ``(B, features)``."""
        standard = (features - self.mean).div_(self.deviation)
        return self._output(standard.to(at_least_float32(features.dtype)))


class _Head(ClosedForm, nn.Linear):
    """A linear layer whose weights have a closed form."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("mean", torch.zeros(in_features))

    def _take(self, rows: Rows, **tensors: Tensor) -> None:
        """Store a fit, beside the features and in their precision."""
        device = rows.home if self.weight.is_cpu else self.weight.device
        dtype = torch.promote_types(rows.dtype, self.weight.dtype)
        self.to(device, dtype)
        for name, tensor in tensors.items():
            getattr(self, name).copy_(tensor.to(dtype))


class LDA(_Head):
    """Linear discriminant analysis: a linear layer whose :meth:`fit` is in closed form.

    Once fitted, its outputs are the classes' log posteriors, up to a constant. A class without
    samples is never predicted. Until then its weights are random, like those of any ``nn.Linear``.

    Args:
        in_features: The length of an embedding.
        num_classes: The number of classes. Labels are ``(B,)``, in ``range(num_classes)``.
        shrinkage: How far to pull the features' within-class correlations to zero: ``"auto"``
            for Ledoit and Wolf's estimate, or a number in [0, 1]. 0 is plain LDA, which breaks
            down when the number of samples nears ``in_features``.

    Example:
        >>> x, labels = torch.tensor([[0.0], [1.0], [4.0], [5.0]]), torch.tensor([0, 0, 1, 1])
        >>> LDA(1, 2).fit(x, labels)(torch.tensor([[2.0], [3.0]])).argmax(1)
        tensor([0, 1])
    """

    axes: Tensor

    def __init__(self, in_features: int, num_classes: int, shrinkage: float | str = "auto") -> None:
        super().__init__(in_features, num_classes)
        if shrinkage != "auto" and (isinstance(shrinkage, str) or not 0 <= shrinkage <= 1):
            raise ValueError(f'shrinkage must be "auto" or in [0, 1], not {shrinkage!r}.')
        self.shrinkage = shrinkage
        self.register_buffer("axes", torch.zeros(in_features, min(in_features, num_classes - 1)))

    def _check_labels(self, labels: Tensor | None) -> None:
        check_classes(labels, self.out_features)

    def fit_rows(self, rows: Rows) -> None:
        """See :class:`ClosedForm`."""
        shape, first = (self.out_features, rows.width), rows.first()
        rows = rows.then(lambda x, _: x.sub_(first))
        priors = rows.total(rows.labels.long().bincount(minlength=shape[0]).double()) / rows.count
        sums = rows.mean(lambda x, y: x.new_zeros(shape).index_add_(0, y.long(), x), *shape)
        centres, mean = sums / or_one(priors)[:, None], sums.sum(0)
        offsets = (centres - mean) * (priors > 0)[:, None]
        weight = self._solved(rows.then(lambda x, y: x.sub_(centres[y.long()])), offsets)
        products, mean = weight @ offsets.T, first + mean
        bias = priors.log().clamp_min(NEVER) - products.diagonal() / 2 - weight @ mean
        self._take(
            rows, weight=weight, bias=bias, mean=mean, axes=self._axes(weight, products, priors)
        )

    def transform(self, features: Tensor) -> Tensor:
        """Discriminant coordinates ``(B, num_classes - 1)``, best first, white within classes."""
        return (features - self.mean) @ self.axes

    def _solved(self, residuals: Rows, offsets: Tensor) -> Tensor:
        """``offsets`` times the pseudo-inverse of the shrunk within-class covariance."""
        deviations = scales(residuals)
        spectrum = Spectrum(residuals.then(lambda x, _: x.div_(deviations)))
        level = or_one(spectrum.values.sum() / residuals.width)
        share = self._share(spectrum, level)
        shrunk = (1 - share) * torch.cat([level[None] * 0, spectrum.values]) + share * level
        inverse = shrunk.reciprocal().where(shrunk > 1e-10 * shrunk[-1], 0)
        return (
            spectrum.solve(inverse[1:, None], inverse[0], (offsets / deviations).T).T / deviations
        )

    def _share(self, spectrum: Spectrum, level: Tensor) -> Tensor | float:
        """How far to shrink. Without any variance within classes, that is all the way."""
        rows, values = spectrum.rows, spectrum.values
        if not values.any():
            return 1.0
        if not isinstance(self.shrinkage, str):
            return self.shrinkage
        fourth = rows.mean(lambda x, _: x.square_().sum(1).square().sum())
        noise = (fourth - values.square().sum()) / rows.count
        signal = (values - level).square().sum() + (rows.width - len(values)) * level**2
        return (noise / or_one(signal)).clamp(1e-6, 1)

    def _axes(self, weight: Tensor, products: Tensor, priors: Tensor) -> Tensor:
        """The principal axes of the whitened class means, from their inner ``products``."""
        roots, count = priors.sqrt()[:, None], self.axes.shape[1]
        values, vectors = torch.linalg.eigh(roots * products * roots.T)
        lengths = values.rsqrt().where(values > 1e-12 * values[-1], 0)
        return weight.T @ (roots * vectors * lengths).flip(1)[:, :count]


class Ridge(_Head):
    """Ridge regression: a linear layer whose :meth:`fit` is in closed form.

    Args:
        in_features: The length of an embedding.
        out_features: The number of targets. Labels are ``(B, out_features)``, or ``(B,)`` for one.
        alpha: The weight of the squared weights beside the sum of squared errors. ``"auto"`` takes,
            for each target, the one with the least leave-one-out error.

    Attributes:
        alphas: ``(out_features,)``, those that were used.

    Example:
        >>> x, y = torch.tensor([[0.0], [1.0], [2.0]]), torch.tensor([1.0, 3.0, 5.0])
        >>> Ridge(1, alpha=0).fit(x, y)(torch.tensor([[10.0]])).round().item()
        21.0
    """

    alphas: Tensor

    def __init__(
        self, in_features: int, out_features: int = 1, alpha: float | str = "auto"
    ) -> None:
        super().__init__(in_features, out_features)
        if alpha != "auto" and (isinstance(alpha, str) or not 0 <= alpha < float("inf")):
            raise ValueError(f'alpha must be "auto" or at least 0, not {alpha!r}.')
        self.alpha = alpha
        self.register_buffer("alphas", torch.zeros(out_features))

    def _check_labels(self, labels: Tensor | None) -> None:
        check_targets(labels, self.out_features)

    def fit_rows(self, rows: Rows) -> None:
        """See :class:`ClosedForm`."""
        rows, mean = centred(rows)
        level = rows.total(self._targets(rows.labels).sum(0)) / rows.count
        spectrum = Spectrum(rows)
        if isinstance(self.alpha, str):
            alphas = self._best(spectrum, level)
        else:
            alphas = rows.zeros(self.out_features) + self.alpha
        products, values = rows.zeros(rows.width, self.out_features), spectrum.values[:, None]
        for _, x, y in spectrum.placed():
            products.addmm_(x.T, self._targets(y) - level, alpha=1 / rows.count)
        inverse = (values + alphas / rows.count).reciprocal().where(values > 0, 0)
        weight = spectrum.solve(inverse, rows.zeros(), rows.total(products)).T
        self._take(rows, weight=weight, bias=level - weight @ mean, mean=mean, alphas=alphas)

    def _targets(self, labels: Tensor) -> Tensor:
        return labels.double().reshape(-1, self.out_features)

    def _best(self, spectrum: Spectrum, level: Tensor) -> Tensor:
        """A sample's error, were it left out, is its residual over one minus its leverage."""
        rows, squares = spectrum.rows, spectrum.rows.count * spectrum.values
        powers = torch.linspace(-6, 4, 31, dtype=torch.float64, device=rows.device)
        alphas = or_one(squares.mean()) * 10**powers
        inverse = (squares[:, None] + alphas).reciprocal()
        products = rows.zeros(len(squares), self.out_features)
        for x, y in spectrum.coordinates():
            products += x.T @ (self._targets(y) - level)
        weights = inverse[..., None] * rows.total(products)[:, None]
        errors = rows.zeros(len(alphas), self.out_features)
        for x, y in spectrum.coordinates():
            residuals = (self._targets(y) - level)[:, None] - torch.tensordot(x, weights, 1)
            free = 1 - 1 / rows.count - x.square() @ inverse
            errors += (residuals / or_one(free)[..., None]).square().sum(0)
        return alphas[rows.total(errors).argmin(0)]
