"""The sliced embedding as a layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..embedding import features
from ..functional import sliced_embedding
from ..measures import MeasuresLike
from ..measures.hosting import on_host
from ..measures.pixels import Spacing
from ..measures.validation import check_counts
from ..references import directions
from ..solvers.settings import Settings
from ..solvers.sliced.tomography import reconstruct
from .precise import Precise


class SlicedEmbedding(Precise):
    """Embed images, clouds or sets by the quantiles of their projections on some directions.

    On images this is the Radon-CDT, on signals the CDT, and on sets sliced-Wasserstein pooling.
    Each feature is the mean of a projection over one of ``quantiles`` equal shares of the mass,
    over ``sqrt(slices * quantiles)``, in the order (channels, slices, quantiles). The Euclidean
    distance between embeddings approximates the sliced 2-Wasserstein distance, from below.

    Args:
        dim: The dimension of the points: 1 for signals, 2 for images and 3 for volumes.
        slices: The number of directions. By default 1 on a line, 32 in the plane, and otherwise
            the larger of 64 and ``dim``.
        quantiles: The number of shares on each.
        learnable: Whether the directions are a parameter. Only their angles count.
        channels, on_empty, log_mass, signed: As in :class:`LOTEmbedding`.

    Attributes:
        directions: ``(slices, dim)``. They start as :func:`references.directions` gives them.

    Example:
        >>> layer = SlicedEmbedding(2, slices=45, quantiles=40)
        >>> features = layer(torch.rand(8, 1, 28, 28))
        >>> features.shape, layer.inverse(features, (28, 28)).shape
        (torch.Size([8, 1800]), torch.Size([8, 1, 28, 28]))
    """

    directions: Tensor

    def __init__(
        self,
        dim: int = 2,
        slices: int | None = None,
        quantiles: int = 32,
        *,
        learnable: bool = False,
        channels: int = Settings.channels,
        on_empty: str = Settings.on_empty,
        log_mass: bool = False,
        signed: bool = False,
    ) -> None:
        super().__init__()
        check_counts(dim=dim, quantiles=quantiles)
        Settings(channels=channels, on_empty=on_empty)  # it refuses bad ones
        features.check_mass_options(log_mass, signed)
        if learnable and dim == 1:
            raise ValueError("A line has one direction, so there is none to learn with dim=1.")
        self.quantiles, self.channels, self.on_empty = quantiles, channels, on_empty
        self.log_mass, self.signed = log_mass, signed
        slices = {1: 1, 2: 32}.get(dim, max(64, dim)) if slices is None else slices
        self.directions = (nn.Parameter if learnable else nn.Buffer)(directions(slices, dim))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Go back to the first directions."""
        self.directions.copy_(directions(self.slices, self.dim))

    @property
    def dim(self) -> int:
        """The dimension of the points."""
        return self.directions.shape[1]

    @property
    def slices(self) -> int:
        """The number of directions."""
        return self.directions.shape[0]

    @property
    def out_features(self) -> int:
        """The length of an embedding."""
        own = self.slices * self.quantiles
        return features.count_features(own, self.channels, self.log_mass, self.signed)

    @on_host
    def forward(
        self,
        x: MeasuresLike,
        weights: Tensor | Sequence[Tensor] | None = None,
        *,
        mask: Tensor | None = None,
        index: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Embed a batch as ``(B, out_features)``. See :func:`as_measures` for the arguments."""
        embeddings = sliced_embedding(
            x,
            self.directions,
            weights,
            mask=mask,
            index=index,
            batch_size=batch_size,
            quantiles=self.quantiles,
            channels=self.channels,
            on_empty=self.on_empty,
            log_mass=self.log_mass,
            signed=self.signed,
        )
        return self._output(embeddings)

    @on_host
    def inverse(self, z: Tensor, grid: Sequence[int], *, spacing: Spacing = None) -> Tensor:
        """The signals, images or volumes ``(B, channels, *grid)`` that embeddings stand for.

        Each channel sums to 1, unless ``log_mass`` or ``signed`` has kept its size.

        Args:
            z: ``(B, out_features)``.
            grid: The number of pixels along each axis.
            spacing: The step between them; by default the longest side spans [-1, 1].
        """
        if not isinstance(grid, Sequence) or len(grid) != self.dim or self.dim > 3:
            raise ValueError(
                f"inverse draws on a grid with one length for each of up to three axes. This layer "
                f"has dim={self.dim}, and the grid is {grid}."
            )
        rows = self.channels * (1 + self.signed)
        values, mass = features.split_features(
            z, self.out_features, rows, self.log_mass, self.signed
        )
        means = values.unflatten(1, (self.slices, self.quantiles)) * values.shape[1] ** 0.5
        images = reconstruct(means, features.normalize_directions(self.directions), grid, spacing)
        if mass is not None:
            images = images * mass.view(-1, *[1] * self.dim).to(images.dtype)
        images = images.view(len(z), rows, *grid)
        return self._output(torch.sub(*images.chunk(2, 1)) if self.signed else images)

    def extra_repr(self) -> str:
        """Its sizes."""
        sizes = "dim", "slices", "quantiles", "out_features"
        return ", ".join(f"{name}={getattr(self, name)}" for name in sizes)
