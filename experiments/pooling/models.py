"""The poolings, in one network."""

from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric.utils import scatter, to_dense_batch

from torch_lot import LOTPool, SlicedEmbedding

DIM, SIZE = 32, 16


class Attention(nn.Module):
    """``softmax(Q X^T) X`` with learned queries."""

    def __init__(self, dim: int, size: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(size, dim) / dim**0.5)

    def forward(self, x: Tensor, index: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Pool tokens ``(B, N, dim)``, or stacked members with an index."""
        if index is not None:
            x, mask = to_dense_batch(x, index)
        scores = self.queries @ x.mT
        scores = scores if mask is None else scores.where(mask[:, None], -torch.inf)
        return (scores.softmax(2) @ x).flatten(1)


class Sliced(SlicedEmbedding):
    """Learned slices, with outputs on the scale of the features, as the other poolings have."""

    def forward(self, x: Tensor, index: Tensor | None = None) -> Tensor:
        """Pool tokens ``(B, N, dim)``, or stacked members with an index."""
        return super().forward(x, index=index) * self.out_features**0.5


class Reduction(nn.Module):
    """Each feature's ``"mean"`` or ``"max"``."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, x: Tensor, index: Tensor | None = None) -> Tensor:
        """Pool tokens ``(B, N, dim)``, or stacked members with an index."""
        if index is not None:
            return scatter(x, index, reduce=self.kind)
        return x.mean(1) if self.kind == "mean" else x.max(1).values


# Each pooling, the width of the layer before it, and its number of features. A mean or a maximum
# can match the others in one of those two, but not in both.
POOLINGS = {
    "LOTPool": (partial(LOTPool, DIM, SIZE), DIM, DIM * SIZE),
    "Mean, wide": (partial(Reduction, "mean"), DIM * SIZE, DIM * SIZE),
    "Max, wide": (partial(Reduction, "max"), DIM * SIZE, DIM * SIZE),
    "Attention": (partial(Attention, DIM, SIZE), DIM, DIM * SIZE),
    "Mean": (partial(Reduction, "mean"), DIM, DIM),
    "Max": (partial(Reduction, "max"), DIM, DIM),
    "Sliced": (partial(Sliced, DIM, DIM, SIZE, learnable=True), DIM, DIM * SIZE),
}


class Classifier(nn.Module):
    """An encoder, one more layer on each member of a set, a pooling and a linear head."""

    def __init__(self, encoder: nn.Module, width: int, pooling: str, classes: int) -> None:
        super().__init__()
        make, dim, features = POOLINGS[pooling]
        self.encoder, self.last = encoder, nn.Sequential(nn.Linear(width, dim), nn.ReLU())
        self.pool, self.head = make(), nn.Linear(features, classes)

    def forward(self, rows: Tensor) -> Tensor:
        """Class scores of the samples with these numbers."""
        x, index = self.encoder(rows)
        return self.head(self.pool(self.last(x), index))
