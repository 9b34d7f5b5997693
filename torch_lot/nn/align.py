"""Alignment as a layer, to go before any embedding."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from .. import alignment
from ..functional import align
from ..measures import Measures, MeasuresLike, as_measures, as_reference
from ..measures.conversion import channels_of
from ..measures.hosting import on_host
from ..measures.validation import check_counts, check_measures
from ..references import barycenter
from .fitted import Fitted

SIZE, SAMPLES, ROUNDS = 128, 64, 3  # of a fitted reference


class Align(Fitted):
    """Take a nuisance out of each sample, so that no embedding after it can see that.

    It moves the points and keeps the weights, and gives :class:`Measures`. A sample's channels
    move together, by the mass that they have, whatever its sign. To take out several kinds, put
    several of these in a row.

    Args:
        kind: ``"shift"`` centres. ``"scale"`` also makes the mean distance from the centre 1.
            ``"shear"`` first takes from each coordinate its regression on the earlier ones, which
            straightens slanted writing. ``"rotation"`` centres, and turns each sample to where
            its transport to the reference is cheapest. Gradients hold that rotation fixed.
        reference: For a rotation: one measure, or an ``(m, d)`` tensor. :meth:`fit` finds one.
        reflections: Whether a rotation may also mirror a sample.
        channels: The rows of ``Measures`` that make a sample; 1 by default. Images have their own,
            also after ``Edges`` or another ``Align``.

    Example:
        >>> cloud = torch.rand(1, 20, 2)
        >>> Align("scale")(3 * cloud + 5).points.allclose(Align("scale")(cloud).points, atol=1e-5)
        True
    """

    reference_points: Tensor
    reference_weights: Tensor

    @on_host
    def __init__(
        self,
        kind: str,
        reference: Measures | Tensor | None = None,
        *,
        reflections: bool = False,
        channels: int | None = None,
    ) -> None:
        super().__init__()
        alignment.check_kind(kind, reference is not None or reflections)
        check_counts(channels=1 if channels is None else channels)
        self.kind, self.reflections, self.channels = kind, reflections, channels
        if kind == "rotation":
            self._reserve("reference_points", "reference_weights")
        if reference is not None:
            self._take(as_reference(reference))

    def _take(self, reference: Measures) -> None:
        check_measures(reference.storage, "Reference")
        self._store(reference_points=reference.points, reference_weights=reference.weights)

    @property
    def reference(self) -> Measures | None:
        """What a rotation turns samples to, once there is one."""
        if self.kind != "rotation" or not self.reference_points.numel():
            return None
        return Measures(self.reference_points, self.reference_weights)

    @torch.no_grad()
    @on_host
    def fit(self, data: MeasuresLike, *, seed: int = 0) -> Self:
        """Find a rotation's reference in samples that are each turned their own way.

        It is the 128-point barycenter of up to 64 of them, which are turned to it in turn. The
        other kinds have nothing to fit.
        """
        if self.kind != "rotation":
            return self
        measures = as_measures(data)
        samples = alignment.by_sample(measures, channels_of(data, self.channels))
        check_measures(samples, allow_empty=True)
        present = samples.counts().cpu().nonzero()[:, 0]
        order = torch.randperm(len(present), generator=torch.Generator().manual_seed(seed))
        chosen = align(Measures._of(samples, measures.dtype)[present[order[:SAMPLES]]], "shift")
        reference = barycenter(chosen[:1], SIZE, seed=seed)
        for _ in range(ROUNDS):
            turned = align(chosen, "rotation", reference, reflections=self.reflections)
            reference = barycenter(turned, SIZE, seed=seed)
        self._take(reference)
        return self

    @on_host
    def forward(
        self,
        x: MeasuresLike,
        weights: Tensor | Sequence[Tensor] | None = None,
        *,
        mask: Tensor | None = None,
        index: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Measures:
        """Align a batch. See :func:`as_measures` for the arguments."""
        channels = channels_of(x, self.channels)
        measures = as_measures(x, weights, mask=mask, index=index, batch_size=batch_size)
        reflections, reference = self.reflections, self.reference
        return align(measures, self.kind, reference, reflections=reflections, channels=channels)

    def extra_repr(self) -> str:
        """Its kind."""
        return repr(self.kind) + ", reflections=True" * self.reflections
