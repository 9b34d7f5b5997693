"""How a batch of measures lies in memory."""

from typing import NamedTuple

import torch
from torch import Tensor


class Window(NamedTuple):
    """Where some ragged rows lie in their storage, once they are padded to one length."""

    places: Tensor  # (b, n)
    real: Tensor  # (b, n), False on the padding

    def read(self, values: Tensor) -> Tensor:
        """The rows ``(b, n, ...)`` of values ``(total, ...)``, with zeros for padding."""
        padded = values.index_select(0, self.places.view(-1)).unflatten(0, self.places.shape)
        return padded.masked_fill_(~self.real.view(*self.real.shape, *[1] * (values.dim() - 1)), 0)


class Storage(NamedTuple):
    """Three layouts, none of which copies a grid or pads a ragged row.

    ======  ================  ============  ===========
    layout  points            weights       offsets
    ======  ================  ============  ===========
    dense   ``(B, N, d)``     ``(B, N)``    ``None``
    images  ``(1, N, d)``     ``(B, N)``    ``None``
    ragged  ``(total, d)``    ``(total,)``  ``(B + 1,)``
    ======  ================  ============  ===========

    Weights are as the user gave them: not normalised, and of any type. There is always at least
    one stored point, if only a weightless one.
    """

    points: Tensor
    weights: Tensor
    offsets: Tensor | None

    def rows(self) -> int:
        """The number of measures."""
        return self.weights.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    def longest(self) -> int:
        """The length that rows are padded to, where padding is asked for."""
        if self.offsets is None:
            return self.weights.shape[1]
        return _longest(self.offsets.diff())

    def counts(self) -> Tensor:
        """Each row's number ``(B,)`` of points that have weight."""
        return self.totals((self.weights != 0).long())

    def window(self, rows: Tensor) -> Window:
        """Where some ragged rows lie, padded to the longest of them."""
        assert self.offsets is not None
        offsets = self.offsets.to(rows.device, non_blocking=True)
        starts, stops = offsets[rows, None], offsets[rows + 1, None]
        places = starts + torch.arange(_longest(stops - starts), device=rows.device)
        return Window(places.clamp_max(len(self.weights) - 1), places < stops)

    def repeated(self, rows: int) -> "Storage":
        """``rows`` copies of a batch of one row, without copying. Others are left as they are."""
        if self.rows() != 1:
            return self
        points = self.points.view(1, *self.points.shape[-2:])
        return Storage(points, self.weights.expand(rows, -1), None)

    def detach(self) -> "Storage":
        """The same storage, cut off from autograd."""
        return Storage(self.points.detach(), self.weights.detach(), self.offsets)

    def row(self, index: int) -> tuple[Tensor, Tensor]:
        """One measure's points ``(n, d)`` and weights ``(n,)``."""
        if self.offsets is None:
            return self.points[index % len(self.points)], self.weights[index]
        start, stop = self.offsets[index : index + 2].tolist()
        return self.points[start:stop], self.weights[start:stop]

    def packed(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The points ``(total, d)`` that have weight, their weights, and each row's count."""
        kept = self.weights != 0
        points = self.points.to(dtype).expand(*kept.shape, -1)
        return points[kept], self.weights[kept], self.counts()

    def totals(self, values: Tensor) -> Tensor:
        """Sum each row of ``values``, which are laid out like the weights, as ``(B, ...)``."""
        if self.offsets is None:
            return values.sum(1)
        sums = values.new_zeros(self.rows() + 1, *values.shape[1:])
        return sums.index_add(0, self._owners(), values)[:-1]

    def per_point(self, values: Tensor) -> Tensor:
        """Repeat each row's ``(B, ...)`` value so that it broadcasts against the row's points."""
        if self.offsets is None:
            return values[:, None]
        return values[self._owners().clamp_max(self.rows() - 1)]

    def _owners(self) -> Tensor:
        assert self.offsets is not None
        places = torch.arange(self.weights.shape[0], device=self.weights.device)
        return torch.searchsorted(self.offsets[1:].to(places.device), places, right=True)


def _longest(sizes: Tensor) -> int:
    return max(int(sizes.max()), 1) if sizes.numel() else 1
