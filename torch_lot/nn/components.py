"""What tangent PCA and PGA have in common: a mean measure, and curves that pass near it."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .. import references
from ..functional import lot_embedding
from ..geodesics.curve import Curve, search
from ..measures import Measures, MeasuresLike, as_measures, as_reference
from ..measures.hosting import on_host
from ..measures.meshes import Origin
from ..measures.numerics import normalise, or_one
from ..measures.validation import check_counts, check_measures
from ..ops.autograd import check_not_transformed
from ..solvers.exact.matching import Matcher
from .fitted import Fitted


def rounding(maps: Tensor, weights: Tensor) -> Tensor:
    """The distance in L2(weights) up to which exact maps ``(B, m, d)`` differ by rounding alone."""
    size, radius = (
        (each.square().sum(2) @ weights).mean().sqrt()
        for each in (maps, maps - (weights @ maps)[:, None])
    )
    return 1e-15 * size + 1e-11 * radius


def principal_axes(fields: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The leading axes ``(count, m, d)`` of fields ``(B, m, d)`` about zero, and all mean squares.

    The axes are orthonormal in L2(weights), and each one's largest entry is positive.
    """
    roots = weights.sqrt()[:, None]
    _, values, axes = torch.linalg.svd((fields * roots).flatten(1), full_matrices=False)
    axes = axes[:count] * axes[:count].gather(1, axes[:count].abs().argmax(1, keepdim=True)).sign()
    return axes.view(count, *fields.shape[1:]) / or_one(roots), values.square() / len(fields)


class Components(Fitted):
    """The interface of :class:`~torch_lot.TangentPCA` and :class:`~torch_lot.PGA`."""

    reference_points: Tensor
    reference_weights: Tensor
    _by_component: str  # the name of a stored tensor with a row for each component

    def __init__(
        self,
        n_components: int,
        size: int,
        reference: Measures | Tensor | None,
        batch_size: int,
        seed: int,
    ) -> None:
        super().__init__()
        check_counts(n_components=n_components, size=size, batch_size=batch_size)
        self.n_components = n_components
        self.size = size
        self.batch_size = batch_size
        self.seed = seed
        self._reserve("reference_points", "reference_weights")
        self._fits_reference = reference is None
        if reference is not None:
            self._set_reference(as_reference(reference))

    @property
    def reference(self) -> Measures:
        """The measure that maps start from: the data's barycenter, unless one was given."""
        self._require(self.reference_points)
        return Measures(self.reference_points[None], self.reference_weights[None])

    @on_host
    def geodesic(self, component: int, t: Tensor | Sequence[float] | float) -> Measures:
        """The measures along a component, a row for each time in ``t``. Its ends are 0 and 1."""
        if not -self.n_components <= component < self.n_components:
            raise ValueError(f"There is no component {component} among {self.n_components}.")
        curve = self._curve(component)
        return self._at(curve.at(torch.as_tensor(t).to(curve.centre).reshape(-1)), curve.weights)

    def _at(self, maps: Tensor, weights: Tensor) -> Measures:
        """The measures that maps ``(B, m, d)`` stand for."""
        moved = Measures(maps.to(self.reference_points.dtype), weights.expand(len(maps), -1))
        return moved._from(Origin(self.reference_points, self._blur()))

    @on_host
    def residual(self, data: MeasuresLike) -> Tensor:
        """``(n_components,)``: the mean exact squared W2 from the measures to each drawn curve."""
        return self._nearest(self._measures(data))[1].mean(0).to(self.reference_points.dtype)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state.get(prefix + self._by_component)
        if saved is not None and len(saved) not in (0, self.n_components):
            raise ValueError(f"The state has n_components={len(saved)}, not {self.n_components}.")
        super()._load_from_state_dict(state, prefix, *rest)

    def _curve(self, component: int) -> Curve:
        """One component, in float64."""
        raise NotImplementedError

    def _through(self, centre: Tensor, v1: Tensor, v2: Tensor) -> Curve:
        weights = normalise(self.reference_weights[None])[0][0]
        return Curve(centre.double(), weights, v1.double(), v2.double())

    def _require(self, tensor: Tensor) -> None:
        if tensor.numel() == 0:
            raise RuntimeError(f"This {type(self).__name__} is not fitted: call fit(data) first.")

    @on_host
    def _set_reference(self, reference: Measures) -> None:
        if len(reference) != 1:
            raise ValueError(f"The reference must be one measure, not {reference}.")
        check_measures(reference.storage, "Reference")
        self._store(reference_points=reference.points[0], reference_weights=reference.weights[0])

    def _measures(self, data: MeasuresLike, fitting: bool = False) -> Measures:
        measures = as_measures(data)
        if isinstance(data, Tensor) and len(measures) != len(data):
            raise ValueError(
                f"Images of shape {tuple(data.shape)} have several channels: give (B, 1, ...), or "
                "Measures.from_images(images) to take each channel as a sample."
            )
        check_measures(measures.storage)
        if not (fitting and self._fits_reference) and measures.dim != self.reference.dim:
            raise ValueError(f"{measures} do not fit the reference, {self.reference}.")
        return measures

    @on_host
    def fit(self, data: MeasuresLike) -> Self:
        """Fit to any input that the layer accepts, with one channel."""
        with torch.inference_mode(False), torch.no_grad(), self._all_or_nothing():
            measures, maps = self._start_fit(data)
            self._fit(measures, maps)
            return self.to(measures.dtype)

    def _fit(self, measures: Measures, maps: Tensor) -> None:
        """Find the components, from the measures and their maps."""
        raise NotImplementedError

    def _start_fit(self, data: MeasuresLike) -> tuple[Measures, Tensor]:
        """Fit the reference; return the measures and their maps ``(B, m, d)`` in float64."""
        measures = self._measures(data, fitting=True).detach()
        size = self.size if self._fits_reference else len(self.reference_weights)
        if self.n_components > min(len(measures) - 1, size * measures.dim):
            raise ValueError(
                f"n_components={self.n_components} must be less than the number of measures "
                f"({len(measures)}), and at most size times dim ({size * measures.dim})."
            )
        if self._fits_reference:
            self._set_reference(self._reference_for(measures))
        self.to(measures.device, measures.dtype)
        return measures, self._maps(measures)

    def _reference_for(self, measures: Measures) -> Measures:
        return references.barycenter(measures, self.size, seed=self.seed)

    def _blur(self) -> float:
        """Of the maps from the reference."""
        return 0.0

    def _maps(self, measures: Measures) -> Tensor:
        reference, blur = self.reference.to(torch.float64), self._blur()
        features = self._embed(measures, reference, blur).double()
        return (
            features.unflatten(1, (len(self.reference_points), -1))
            / or_one(reference.weights.T).sqrt()
        )

    def _embed(self, measures: Measures, reference: Measures, blur: float) -> Tensor:
        return lot_embedding(measures if blur else measures.to(torch.float64), reference, blur=blur)

    def _batches(self, measures: Measures, order: Tensor | None = None) -> Iterator[Matcher]:
        for rows in (torch.arange(len(measures)) if order is None else order).split(
            self.batch_size
        ):
            yield Matcher(measures[rows].storage, self.reference_weights)

    def _check_not_transformed(self, measures: Measures) -> None:
        points, weights, _ = measures.storage
        check_not_transformed("The search for the nearest point on a curve", points, weights)

    @torch.no_grad()
    def _nearest(self, measures: Measures, curves: list[Curve] | None = None) -> Tensor:
        """The times and the squared distances of the nearest points, as ``(2, B, curves)``."""
        self._check_not_transformed(measures)
        curves = curves or [self._curve(k) for k in range(self.n_components)]
        parts = [
            torch.stack([torch.stack(search(matcher, curve)[:2]) for curve in curves], 2)
            for matcher in self._batches(measures)
        ]
        return torch.cat(parts, 1)
