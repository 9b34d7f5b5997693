"""Principal Geodesic Analysis."""

from collections.abc import Iterator
from itertools import islice, repeat
from typing import Self

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..errors import warn
from ..geodesics.constraints import constrain, extend, orthogonal
from ..geodesics.curve import Curve, search
from ..geodesics.descent import descend, objective
from ..measures import Measures, MeasuresLike
from ..measures.hosting import on_host
from ..measures.numerics import or_one
from ..solvers.exact.matching import Matcher
from .components import Components, principal_axes
from .tangent_pca import SPAN


class PGA(Components):
    """Principal geodesics in Wasserstein space: Algorithm 1 of Seguy and Cuturi (2015).

    Component ``k`` is the curve ``Z_t = Y - V1 + t (V1 + V2)`` through the reference ``Y`` that
    minimises the mean of ``min_t W2(Z_t, X_i)^2``, plus a penalty that keeps ``V1`` and ``V2``
    parallel. ``Y - V1`` and ``Y + V2`` are optimal maps, and components are orthogonal.

    Args:
        n_components: The number of components.
        size: The number of points of the barycenter that is fitted as the reference.
        reference: A barycenter of the data, if you have one: ``Measures`` with one row, or
            ``(m, d)`` points. Every component passes through it.
        init: ``"pca"`` starts from tangent PCA, and ``"random"`` from small random fields.
        penalty: The weight of ``Omega``, divided by the data's variance so that it has no units.
        tol: Steps shorten when they gain less than this share; after the shortest, the fit ends.
        max_steps: The most steps for one component.
        batch_size: Larger data sets are fitted in mini-batches of this many measures.
        progress: Whether to show a bar once fitting has taken a second.
        seed: For the barycenter's sample, the random start and the mini-batches.

    Attributes:
        v1, v2: The parameters, ``(n_components, m, d)``.
        residuals: ``(n_components,)``, :meth:`residual` of the data that was fitted.

    Example:
        >>> clouds = torch.rand(1, 10, 1) + torch.tensor([-1.0, 0.0, 1.0])[:, None, None]
        >>> model = PGA(n_components=1, size=10).fit(clouds)
        >>> model(clouds[:2] + 0.25).round(decimals=3).T
        tensor([[-0.7500,  0.2500]])
    """

    v1: nn.Parameter
    v2: nn.Parameter
    residuals: Tensor
    deviation: Tensor  # the data's RMS LOT distance from the reference
    _by_component = "v1"

    def __init__(
        self,
        n_components: int = 3,
        size: int = 100,
        *,
        reference: Measures | Tensor | None = None,
        init: str = "pca",
        penalty: float = 0.1,
        tol: float = 5e-4,
        max_steps: int = 100,
        batch_size: int = 1024,
        progress: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(n_components, size, reference, batch_size, seed)
        if init not in ("pca", "random"):
            raise ValueError(f'init must be "pca" or "random", not {init!r}.')
        if not (penalty >= 0 and tol >= 0 and max_steps >= 0):
            raise ValueError("penalty, tol and max_steps cannot be negative.")
        self.init, self.penalty, self.tol = init, penalty, tol
        self.max_steps, self.progress = max_steps, progress
        self._reserve("v1", "v2", trained=True)
        self._reserve("residuals", "deviation")

    def _fit(self, measures: Measures, maps: Tensor) -> None:
        fields, generator = maps - self.reference_points, torch.Generator().manual_seed(self.seed)
        origin = self._through(self.reference_points, fields[0] * 0, fields[0] * 0)
        unit = origin.dot(fields, fields).mean().sqrt().item() or 1.0
        noise = 1e-5 * origin.norm(origin.centre).item()
        if origin.norm(fields.mean(0)) > max(unit / 2**0.5, noise):
            warn(
                "The reference is further from the data's mean than the data is, so components "
                "through it fit poorly. Leave reference out, or use references.barycenter.",
                UserWarning,
            )
        batches, basis, found = self._endless(measures, generator), fields[:0], []
        for component in range(self.n_components):
            starts = self._starts(origin, orthogonal(origin, fields, basis), unit, generator)
            starts = [constrain(start, basis) for start in starts]
            steps = descend(batches, starts, basis, self.penalty / unit**2, unit, self.tol)
            title = f"PGA component {component + 1}/{self.n_components}"
            with tqdm(desc=title, unit=" steps", delay=1, disable=not self.progress) as bar:
                for curve, residual in islice(steps, self.max_steps + 1):  # noqa: B007
                    bar.set_postfix(residual=f"{residual:.4g}", refresh=False)
                    bar.update()
            # The descent only estimates residuals, so the start competes again in a full search.
            finalists = [curve, *starts[: 2 if len(measures) > self.batch_size else 1]]
            residuals = self._nearest(measures, finalists)[1].mean(0)
            best = finalists[int(residuals.argmin())]
            basis = extend(best, basis)
            found.append((best.v1, best.v2, residuals.min()))
        v1, v2, residuals = (torch.stack(field) for field in zip(*found, strict=True))
        self._store(v1=v1, v2=v2, residuals=residuals, deviation=v1.new_tensor([unit]))

    @on_host
    def forward(self, data: MeasuresLike) -> Tensor:
        """``(B, n_components)``: signed distances from the mean along each. No gradient."""
        measures = self._measures(data)
        with torch.no_grad():
            curves = [self._curve(k) for k in range(self.n_components)]
            middles = torch.cat([curve.nearest(curve.centre[None]) for curve in curves])
            lengths = torch.stack([curve.norm(curve.velocity) for curve in curves])
        return self._output(((self._nearest(measures)[0] - middles) * lengths).to(measures.dtype))

    @on_host
    def times(self, data: MeasuresLike) -> Tensor:
        """``(B, n_components)``: the time in [0, 1] at which each component is nearest."""
        measures = self._measures(data)
        return self._nearest(measures)[0].to(measures.dtype)

    @on_host
    def loss(self, data: MeasuresLike) -> Tensor:
        """``(n_components,)``: each component's objective, with gradients to ``v1`` and ``v2``.

        To go on fitting with your own optimiser, step on its sum and then call :meth:`constrain_`.
        """
        self._check_not_transformed(measures := self._measures(data))
        matcher, losses = Matcher(measures.storage, self.reference_weights), []
        for curve in map(self._curve, range(self.n_components)):
            with torch.no_grad():
                match = search(matcher, curve).match
            penalty = self.penalty / self.deviation.double().square()[0]
            losses.append(objective(matcher, curve, match, penalty))
        return torch.stack(losses).to(self.v1.dtype)

    @torch.no_grad()
    def constrain_(self) -> Self:
        """Make the components orthogonal and their ends optimal maps again, in place."""
        basis = self.v1[:0].double()
        for component in range(self.n_components):
            curve = constrain(self._curve(component), basis)
            self.v1[component], self.v2[component], basis = curve.v1, curve.v2, extend(curve, basis)
        return self

    def _curve(self, component: int) -> Curve:
        self._require(self.v1)
        return self._through(self.reference_points, self.v1[component], self.v2[component])

    def _endless(self, measures: Measures, generator: torch.Generator) -> Iterator[Matcher]:
        if len(measures) <= self.batch_size:
            yield from repeat(next(self._batches(measures)))
        while True:
            order = torch.randperm(len(measures), generator=generator)
            yield from self._batches(measures, order[: len(order) - len(order) % self.batch_size])

    def _starts(
        self, origin: Curve, fields: Tensor, unit: float, generator: torch.Generator
    ) -> list[Curve]:
        """Small random fields, or the principal axis out to two deviations and to the extremes."""
        if self.init == "random":
            noise = torch.randn(2, *fields.shape[1:], generator=generator).to(fields)
            v1, v2 = 0.01 * unit * noise / or_one(origin.norm(noise))[:, None, None]
            return [origin._replace(v1=v1, v2=v2)]
        mean = fields.mean(0)
        axis = principal_axes(fields - mean, origin.weights, 1)[0][0]
        scores = origin.dot(fields - mean, axis)
        ends = [(SPAN * scores.std(),) * 2, (-scores.min(), scores.max())]
        return [origin._replace(v1=low * axis - mean, v2=high * axis + mean) for low, high in ends]
