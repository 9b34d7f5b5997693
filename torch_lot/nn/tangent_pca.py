"""Principal components of LOT embeddings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import references
from ..embedding.default_blur import compute_default_blur
from ..functional import unbalanced_embedding
from ..geodesics.curve import Curve
from ..measures import Measures, MeasuresLike
from ..measures.hosting import on_host
from ..measures.lattice import find
from ..measures.numerics import or_one
from ..solvers.settings import check_reach
from .components import Components, principal_axes, rounding
from .unbalanced import UnbalancedEmbedding

SPAN = 2.0  # deviations on each side of the mean that a drawn component covers
FEWEST = 256  # points of a grid from which maps are entropic


class TangentPCA(Components):
    """PCA of LOT embeddings, after Wang, Slepcev, Basu, Ozolek and Rohde (2013).

    The maps are exact. From a reference on a grid of at least 256 points, such as a template, they
    have the layer's default blur instead, which gives pictures at full resolution.

    Args:
        n_components: The number of components.
        size: The number of points of the barycenter that is fitted as the reference.
        reference: A reference to use instead: ``Measures`` with one row, or ``(m, d)`` points.
        seed: For the barycenter's sample of a large data set.
        reach, keep_mass: With a ``reach``, it is the PCA of an :class:`UnbalancedEmbedding`, whose
            components also grow and shrink mass. The reference is then fitted by k-means, and the
            mean and the components have ``d + 1`` columns.

    Attributes:
        mean: ``(m, d)``, the mean map.
        components: ``(n_components, m, d)``, orthonormal in L2 of the reference.
        deviations: ``(n_components,)``, the standard deviation of the scores.
        explained_variance_ratio: ``(n_components,)``, shares of the embeddings' total variance.

    Example:
        >>> import torch
        >>> clouds = torch.rand(1, 10, 2) + torch.linspace(-1, 1, 5)[:, None, None]
        >>> TangentPCA(n_components=1, size=10).fit(clouds).explained_variance_ratio
        tensor([1.])
    """

    mean: Tensor
    components: Tensor
    deviations: Tensor
    explained_variance_ratio: Tensor
    unbalanced: Tensor | None
    _by_component = "components"

    def __init__(
        self,
        n_components: int = 3,
        size: int = 100,
        *,
        reference: Measures | Tensor | None = None,
        seed: int = 0,
        reach: float | None = None,
        keep_mass: bool = False,
    ) -> None:
        super().__init__(n_components, size, reference, batch_size=1024, seed=seed)
        self._reserve("mean", "components", "deviations", "explained_variance_ratio")
        self.register_buffer("blur", None)  # an exact model's state has none
        self.register_buffer("unbalanced", None)  # the reach and keep_mass
        if reach is not None:
            check_reach(reach, None)
            self.unbalanced = torch.tensor([reach, keep_mass], dtype=torch.float64)
        elif keep_mass:
            raise ValueError("keep_mass is for unbalanced transport: give a reach.")

    @property
    def explained_variance(self) -> Tensor:
        """``(n_components,)``, the variance of the scores, with Bessel's correction."""
        return self.deviations.square()

    def _keeps(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        return tensor is self._buffers.get("unbalanced") or super()._keeps(tensor, dtype)

    def _blur(self) -> float:
        blur = self._buffers.get("blur")  # format 1 has no such buffer
        return 0.0 if blur is None else blur.item()

    def _options(self) -> dict[str, Any]:
        """Of the unbalanced embedding, if it is one."""
        both = self._buffers.get("unbalanced")
        return {} if both is None else {"reach": both[0].item(), "keep_mass": bool(both[1])}

    def _reference_for(self, measures: Measures) -> Measures:
        if self._options():  # a barycenter would have points between the parts, out of their reach
            return references.kmeans(measures, self.size, seed=self.seed)
        return super()._reference_for(measures)

    def _embed(self, measures: Measures, reference: Measures, blur: float) -> Tensor:
        if options := self._options():
            return unbalanced_embedding(measures, reference, **options)
        return super()._embed(measures, reference, blur)

    def _at(self, maps: Tensor, weights: Tensor) -> Measures:
        if options := self._options():
            features = (maps * weights.sqrt()[:, None]).flatten(1).to(self.reference_points.dtype)
            return UnbalancedEmbedding(self.reference, **options).inverse(features)
        return super()._at(maps, weights)

    def residual(self, data: MeasuresLike) -> Tensor:
        """``(n_components,)``: the mean exact squared W2 from the measures to each drawn curve.

        It is not defined with a ``reach``.
        """
        if self._options():
            raise ValueError("residual is for balanced transport: use explained_variance_ratio.")
        return super().residual(data)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        blur = self._buffers.get("blur")
        with super()._all_or_nothing():
            try:
                yield
            except BaseException:
                self.register_buffer("blur", blur)
                raise

    def _start_fit(self, data: MeasuresLike) -> tuple[Measures, Tensor]:
        points, weights = self.reference_points, self.reference_weights
        on_grid = not self._fits_reference and len(points) >= FEWEST and points.shape[1] in (2, 3)
        blur = (
            compute_default_blur(points[None], weights[None]) if on_grid and find(points) else None
        )
        self.register_buffer("blur", blur)
        return super()._start_fit(data)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in ("blur", "unbalanced"):
            saved = state.get(prefix + name)
            self.register_buffer(
                name, None if saved is None else saved.to(self.mean.device, copy=True)
            )
        super()._load_from_state_dict(state, prefix, *rest)

    def _fit(self, measures: Measures, maps: Tensor) -> None:
        mean, count, weights = maps.mean(0), self.n_components, self.reference_weights.double()
        axes, squares = principal_axes(maps - mean, weights, count)
        squares = squares.where(squares.sqrt() > rounding(maps, weights), 0)
        self._store(
            mean=mean,
            components=axes,
            deviations=(squares[:count] * len(maps) / (len(maps) - 1)).sqrt(),
            explained_variance_ratio=squares[:count] / or_one(squares.sum()),
        )

    @on_host
    def forward(self, data: MeasuresLike) -> Tensor:
        """``(B, n_components)``: signed distances from the mean along each component, unclipped."""
        self._require(self.mean)
        measures = self._measures(data)
        fields = (self._maps(measures) - self.mean) * self.reference_weights[:, None]
        scores = fields.flatten(1) @ self.components.flatten(1).double().T
        return self._output(scores.to(measures.dtype))

    @on_host
    def times(self, data: MeasuresLike) -> Tensor:
        """``(B, n_components)``: the scores as times on the drawn geodesics, clipped to [0, 1]."""
        return (self(data) / or_one(2 * SPAN * self.deviations) + 0.5).clamp(0, 1)

    def _curve(self, component: int) -> Curve:
        self._require(self.mean)
        field = SPAN * self.deviations[component] * self.components[component]
        return self._through(self.mean, field, field)
