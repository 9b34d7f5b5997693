"""Search by the Wasserstein distance."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..embedding.matrices import compute_squared_distances
from ..functional import lot_embedding
from ..measures import Measures, MeasuresLike, Storage, as_measures, as_reference
from ..measures.conversion import channels_of
from ..measures.hosting import on_host
from ..measures.precision import full_precision
from ..measures.validation import check_counts, check_measures
from ..references import barycenter
from .fitted import Fitted

SIZE = 96  # of the default reference
WAVE = 32  # candidates that are solved at least, before it is asked whether to go on
MARGIN = 1.1  # on the worst overestimate so far, since the samples that come first have the least
SCORES = 2**24  # distances between embeddings that are held at a time


class Neighbors(NamedTuple):
    """For each query, ``(B, k)``, nearest first."""

    distances: Tensor
    indices: Tensor


class WassersteinNeighbors(Fitted):
    """Find the nearest samples by exact 2-Wasserstein distance, solving for few of them.

    It goes through the samples in the order of their LOT distances from a query, and finds their
    exact distances. That shows by how much LOT distances overestimate. It stops once the next is
    too far to be among the nearest even so. The distances that it gives are exact, and have no
    gradient. ``state_dict`` holds the data.

    Args:
        reference: For the embeddings. By default a 96-point barycenter of the data.
        candidates: A fixed number of samples to solve for each query, instead of that rule.
        channels: The rows of ``Measures`` that make a sample; 1 by default. Images have their own.
            The squared distances of a sample's channels are summed.

    Example:
        >>> clouds = torch.rand(1, 30, 2) + torch.arange(50.0).view(50, 1, 1)
        >>> distances, indices = WassersteinNeighbors().fit(clouds)(clouds[:1] + 7.25, k=2)
        >>> indices
        tensor([[7, 8]])
    """

    reference_points: Tensor
    reference_weights: Tensor
    points: Tensor
    weights: Tensor
    offsets: Tensor
    centre: Tensor
    embeddings: Tensor  # less that centre, so that products of them do not cancel
    _shaped_by_each_fit = (
        "reference_points",
        "reference_weights",
        "points",
        "weights",
        "offsets",
        "centre",
        "embeddings",
    )

    @on_host
    def __init__(
        self,
        reference: Measures | Tensor | None = None,
        *,
        candidates: int | None = None,
        channels: int | None = None,
    ) -> None:
        super().__init__()
        given = {"candidates": candidates, "channels": channels}
        check_counts(**{name: count for name, count in given.items() if count is not None})
        self.candidates, self.channels = candidates, channels
        self._fits_reference = reference is None
        self._reserve(*self._shaped_by_each_fit)
        if reference is not None:
            reference = as_reference(reference)
            self._store(reference_points=reference.points, reference_weights=reference.weights)

    @torch.no_grad()
    @on_host
    def fit(self, data: MeasuresLike) -> Self:
        """Keep the samples to search, and embed them. Give any weights in ``Measures``."""
        measures, channels = as_measures(data), channels_of(data, self.channels)
        if not len(measures):
            raise ValueError("There are no samples to search.")
        check_measures(measures.storage, channels=channels)
        reference = barycenter(measures, SIZE) if self._fits_reference else self._reference()
        embeddings = lot_embedding(measures, reference, channels=channels)
        points, weights, offsets = Measures.cat([measures]).storage
        assert offsets is not None
        self._store(
            reference_points=reference.points.to(points.device),
            reference_weights=reference.weights.to(points.device),
            points=points,
            weights=weights.to(torch.promote_types(weights.dtype, torch.float32)),
            offsets=offsets.to(points.device),
            centre=(centre := embeddings.median(0).values),
            embeddings=embeddings.sub_(centre),
        )
        return self

    def _reference(self) -> Measures:
        return Measures(self.reference_points, self.reference_weights)

    @torch.no_grad()
    @on_host
    def forward(
        self,
        queries: MeasuresLike,
        k: int = 10,
        *,
        weights: Tensor | Sequence[Tensor] | None = None,
        mask: Tensor | None = None,
        index: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Neighbors:
        """The ``distances`` and the ``indices`` ``(B, k)`` of each query's nearest samples."""
        check_counts(k=k)
        if not len(self.embeddings):
            raise ValueError("There are no samples to search: call fit(data) first.")
        if k > min(len(self.embeddings), self.candidates or k):
            fixed = f" and candidates={self.candidates}" * (self.candidates is not None)
            raise ValueError(f"k={k} is too many for {len(self.embeddings)} samples{fixed}.")
        measures = as_measures(queries, weights, mask=mask, index=index, batch_size=batch_size)
        channels = channels_of(queries, (len(self.offsets) - 1) // len(self.embeddings))
        if measures.dim != self.points.shape[1]:
            raise ValueError(
                f"The queries are {measures.dim}-D, but the data is {self.points.shape[1]}-D."
            )
        check_measures(measures.storage, "Query", channels=channels)
        embedded = lot_embedding(measures, self._reference(), channels=channels) - self.centre
        data = Measures._of(
            Storage(self.points, self.weights, self.offsets.cpu()), self.points.dtype
        )
        packed, found = Measures.cat([measures]).storage, list[Neighbors]()
        with full_precision(embedded.device):
            for part in embedded.split(max(SCORES // len(self.embeddings), 1)):
                for guesses in torch.cdist(part.to(self.embeddings), self.embeddings):
                    rows = range(len(found) * channels, (len(found) + 1) * channels)
                    found.append(self._search(data, [packed.row(x) for x in rows], guesses, k))
        distances = embedded.new_empty(len(found), k)
        indices = self.offsets.new_empty(len(found), k)
        for row, each in enumerate(found):
            distances[row], indices[row] = each
        return Neighbors(distances, indices)

    def _search(
        self, data: Measures, query: list[tuple[Tensor, Tensor]], guesses: Tensor, k: int
    ) -> Neighbors:
        wanted = min(self.candidates or max(2 * k, WAVE), len(guesses))
        chosen, exact, left = self.offsets[:0], guesses[:0].double(), guesses.clone()
        while wanted:
            wave = left.topk(wanted, largest=False).indices
            left[wave], rows = torch.inf, wave * len(query)
            parts = [
                compute_squared_distances(data[rows + c].storage, *own)
                for c, own in enumerate(query)
            ]
            chosen = torch.cat([chosen, wave])
            exact = torch.cat([exact, torch.stack(parts).sum(0).sqrt()])
            # Each guess, as it would be for a sample just as far as the last neighbour so far.
            last = exact.kthvalue(k).values
            reach = MARGIN * (guesses[chosen] * (last / exact).where(exact > last, 1)).max()
            wanted = 0 if self.candidates else min(int((left < reach).sum()), len(chosen))
        order = chosen.argsort()  # so that a tie goes to the earlier sample
        order = order[exact[order].argsort(stable=True)[:k]]
        return Neighbors(exact[order], chosen[order])
