"""The data sets, each with the encoder that turns its samples into sets."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from experiments.common import clouds, mnist
from experiments.pooling.features import fortunes, minilm_tokens
from torch_lot.datasets.splits import ranks_in_class

WIDTH, FOLDS = 64, 10


class Task(NamedTuple):
    """An encoder takes the numbers of some samples, and gives their members and an index."""

    encoder: Callable[[Tensor], nn.Module]  # made from the numbers of the training samples
    width: int
    labels: Tensor
    folds: Tensor  # in which each sample is tested; -1 for none
    steps: int
    runs: int  # each with its own seed, and the next fold


def _stacked(sets: list[Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
    chosen = [sets[row] for row in rows.tolist()]
    return torch.cat(chosen), torch.repeat_interleave(torch.tensor([*map(len, chosen)]))


def _folds(labels: Tensor) -> Tensor:
    return ranks_in_class(labels, torch.Generator().manual_seed(0)) % FOLDS


class Convolutions(nn.Module):
    """A digit becomes a 7 x 7 map."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.images, self.layers = images, nn.Sequential()
        for before, after, stride in ((1, 16, 2), (16, 32, 2), (32, WIDTH, 1)):
            self.layers.extend(
                [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
            )

    def forward(self, rows: Tensor) -> tuple[Tensor, None]:
        """Tokens ``(B, 49, width)``, which need no index."""
        return self.layers(self.images[rows]).flatten(2).mT, None


class GIN(nn.Module):
    """Three layers of a graph isomorphism network (Xu et al., 2019)."""

    def __init__(self, nodes: list[Tensor], edges: list[Tensor]) -> None:
        super().__init__()
        self.nodes, self.edges = nodes, edges
        self.layers = nn.ModuleList(
            nn.Sequential(
                *(nn.Linear(before, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()),
                *(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()),
            )
            for before in (nodes[0].shape[1], WIDTH, WIDTH)
        )

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """See :class:`Task`."""
        (x, index), (edges, owners) = _stacked(self.nodes, rows), _stacked(self.edges, rows)
        ends = (edges + torch.searchsorted(index, owners)[:, None]).T
        shape, ones = (len(x), len(x)), torch.ones(ends.numel())
        both = torch.cat([ends, ends.flip(0)], 1)
        neighbours = torch.sparse_coo_tensor(both, ones, shape, check_invariants=False)
        for layer in self.layers:
            x = layer(x + neighbours @ x)
        return x, index


class Instances(nn.Module):
    """One layer on each instance of a bag, whose columns are scaled by the training bags."""

    def __init__(self, bags: list[Tensor], training: Tensor) -> None:
        super().__init__()
        deviation, mean = torch.std_mean(torch.cat([bags[row] for row in training]), 0)
        self.bags = [(bag - mean) / deviation.where(deviation > 0, 1) for bag in bags]
        self.layers = nn.Sequential(nn.Linear(len(mean), WIDTH), nn.ReLU())

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """See :class:`Task`."""
        x, index = _stacked(self.bags, rows)
        return self.layers(x), index


class Frozen(nn.Module):
    """Tokens as they are."""

    def __init__(self, tokens: list[Tensor]) -> None:
        super().__init__()
        self.tokens = tokens

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """See :class:`Task`."""
        return _stacked(self.tokens, rows)


def _digits(root: Path) -> Task:
    """The test split is the one fold."""
    (images, labels), (unseen, answers) = mnist(root), mnist(root, train=False)
    folds = torch.cat([torch.full_like(labels, -1), torch.zeros_like(answers)])
    images = torch.cat([images, unseen])
    return Task(lambda _: Convolutions(images), WIDTH, torch.cat([labels, answers]), folds, 400, 5)


def _graphs(root: Path, name: str) -> Task:
    """A node is its tag; where there are no tags, its degree."""
    with np.load(root / f"{name}.npz") as file:
        keys = "node_tags", "edges", "offsets", "labels", "test_fold"
        tags, edges, offsets, labels, folds = (torch.from_numpy(file[key]).long() for key in keys)
    if not tags.any():
        tags = edges.flatten().bincount(minlength=len(tags)).clamp_max(63)
    owners, order = (torch.searchsorted(offsets, edges[:, 0].contiguous(), right=True) - 1).sort()
    counts = owners.bincount(minlength=len(labels)).tolist()
    own = list((edges[order] - offsets[owners, None]).split(counts))
    nodes = list(nn.functional.one_hot(tags).float().split(offsets.diff().tolist()))
    steps, runs = (600, 10) if len(labels) > 2000 else (200, 20)
    return Task(lambda _: GIN(nodes, own), WIDTH, labels, folds, steps, runs)


def _bags(root: Path, name: str) -> Task:
    bags, labels = clouds(root, name)
    bags = [bag.float() for bag in bags]
    return Task(lambda training: Instances(bags, training), WIDTH, labels, _folds(labels), 100, 30)


def _texts(root: Path, folder: Path) -> Task:
    """The tokens are kept under the root."""
    (texts, labels), kept = fortunes(folder), root / "fortunes_minilm.pt"
    if not kept.exists():
        torch.save(minilm_tokens(texts), kept)
    tokens = torch.load(kept)
    return Task(lambda _: Frozen(tokens), tokens[0].shape[1], labels, _folds(labels), 600, 10)


def load(name: str, root: Path, texts: Path) -> Task:
    """``MNIST``, ``fortunes``, or the stem of a file of graphs (``tu_``) or of bags."""
    if name == "MNIST":
        return _digits(root)
    if name == "fortunes":
        return _texts(root, texts)
    return _graphs(root, name) if name.startswith("tu_") else _bags(root, name)
