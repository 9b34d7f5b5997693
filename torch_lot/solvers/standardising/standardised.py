"""Standardised measures, and how derivatives pass back through their centre and scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.constants import ZERO_RADIUS
from ...measures.blocks import weighty_columns
from ...measures.numerics import less_mean, normalise, or_one, root
from . import outliers


class Standardised(NamedTuple):
    """Measures of mass 1, centred, at a mean distance of 1 from their centres, outliers aside.

    An empty measure has no weight at all. Bad input is not refused here, but marked as not
    ``sound``, so that a whole batch is checked at once.
    """

    points: Tensor  # (b, d, n)
    weights: Tensor  # (b, n)
    centre: Tensor  # (b, d, 1), in the data's units
    scale: Tensor  # (b, 1, 1)
    mass: Tensor  # (b, 1), before normalising
    variance: Tensor  # (b,), the mean squared distance from the centre
    extent: Tensor  # (b,), the greatest distance of a point that has weight
    sound: Tensor  # (b,), finite and not negative
    usable: Tensor  # (b,), sound and not empty
    outliers: Tensor | None = None  # (b, n): the points left out of the centre and the scale
    factors: Tensor | None = None  # (b, n): by which far points were drawn in

    def rows(self, index: slice | Tensor) -> "Standardised":
        """Select measures. A single one is shared by all rows, and stays."""
        if len(self.weights) == 1:
            return self
        return Standardised._make(None if field is None else field[index] for field in self)

    def to(self, device: str, dtype: torch.dtype) -> "Standardised":
        """Move to a device and a precision."""
        return Standardised._make(
            None if x is None else x.to(device, dtype if x.is_floating_point() else None)
            for x in self
        )

    def tidied(self) -> "Standardised":
        """With the weightless points, which may be anywhere, at the centre."""
        return self._replace(points=self.points * self.weights[:, None].sign())

    def weighty(self) -> "Standardised":
        """Drop as many weightless points as all rows can spare. The rest go last, to the centre."""
        if self.weights.is_cpu and self.weights.amin() > 0:
            return self
        columns, weights = weighty_columns(self.weights.clamp_min(0))
        points = self.points.gather(2, columns[:, None].expand(-1, self.points.shape[1], -1))
        marks, factors = (
            x if x is None else x.gather(1, columns) for x in (self.outliers, self.factors)
        )
        return self._replace(
            points=points, weights=weights, outliers=marks, factors=factors
        ).tidied()

    def drawn_in(self, values: Tensor) -> Tensor:
        """Points or gradients ``(b, d, n)``, times the factors."""
        return values if self.factors is None else values * self.factors[:, None]

    def has_outliers(self) -> Tensor:
        """Which rows ``(b,)`` have any."""
        return torch.zeros_like(self.usable) if self.outliers is None else self.outliers.any(1)

    def marking_weightless(self) -> "Standardised":
        """With those weightless points among the outliers that any weight would make so."""
        if self.weights.all():
            return self
        radii = radii_of(self.points)[:, 0]
        rows = outliers.suspects(radii, self.weights, radii.amax(1))
        if rows is None:
            return self
        marks = outliers.marks(self.points, self.weights, rows) & (self.weights == 0)
        return self._replace(outliers=marks if self.outliers is None else marks | self.outliers)

    def restore(self, maps: Tensor) -> Tensor:
        """Put maps ``(b, m, d)`` back in the data's units."""
        return torch.addcmul(self.centre.mT, self.scale, maps)

    def pull_back_points(self, gradient: Tensor, pull: "Pull") -> Tensor:
        """Turn a gradient ``(b, d, n)`` at the standard points into one at the given points.

        It works in place, and the result is the scale times too large.
        """
        counted, radii, shift = self._pulled(pull)
        gradient.addcmul_(self.points, (pull.stretch * counted / or_one(radii))[:, None])
        return gradient.addcmul_(shift, counted[:, None])

    def pull_back_weights(self, gradient: Tensor, pull: "Pull") -> Tensor:
        """Make a gradient ``(b, n)`` at the normalised weights one at the given ones."""
        counted, radii, shift = self._pulled(pull)
        moved = less_mean(pull.stretch * radii + (shift.mT @ self.points)[:, 0], counted)
        if self.outliers is not None:
            moved *= ~self.outliers / or_one((self.weights * ~self.outliers).sum(1, keepdim=True))
        whole = less_mean(gradient, self.weights) + moved
        return whole * (self.usable[:, None] / or_one(self.mass))

    def _pulled(self, pull: "Pull") -> tuple[Tensor, Tensor, Tensor]:
        """The weights that count, the radii, and the centre's gradient, through the scale too."""
        counted, radii = counted_weights(self.weights, self.outliers), radii_of(self.points)[:, 0]
        radii = torch.threshold_(radii, ZERO_RADIUS, 0)
        lean = ((counted / or_one(radii))[:, None] @ self.points.mT).mT
        return counted, radii, pull.shift - pull.stretch[..., None] * lean


class Pull(NamedTuple):
    """A loss's gradients by the units that a measure was standardised in."""

    stretch: Tensor  # (b, 1): by the log of the scale
    shift: Tensor | float = 0.0  # (b, d, 1): by the centre


def standardised_again(
    points: Tensor, weights: Tensor, marks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The standard points ``(b, d, n)`` and the weights, in a form that autograd can follow.

    It takes float64 points of ordinary size, and the outliers that :func:`standardise` found.
    """
    weights = normalise(weights)[0]
    counted = counted_weights(weights, marks)[..., None]
    moved = points - heaviest(points.detach(), counted[..., 0])
    centred = moved - moved @ counted
    squares = centred.square().sum(1, keepdim=True)
    central = squares < (ZERO_RADIUS * squares.detach().sqrt() @ counted.detach()).square()
    return centred / or_one(root(squares.masked_fill(central, 0)) @ counted), weights


def heaviest(points: Tensor, weights: Tensor) -> Tensor:
    """That point ``(b, d, 1)``, or zero. From there, points that coincide are at exactly zero."""
    weight, place = weights[:, None].max(2, keepdim=True)
    return points.take_along_dim(place, 2) * weight.sign()


def counted_weights(weights: Tensor, marks: Tensor | None) -> Tensor:
    """The weights that the centre and the scale are taken over."""
    if marks is None:
        return weights
    counted = normalise(weights * ~marks, weights.dtype)[0]
    return torch.where(marks.any(1, keepdim=True), counted, weights)  # the rest keep their bits


def radii_of(points: Tensor) -> Tensor:
    """The lengths ``(b, 1, n)`` of points ``(b, d, n)``."""
    return points.square().sum(1, keepdim=True).sqrt_()
