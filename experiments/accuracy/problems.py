"""Seeded problems of every kind that has troubled a transport layer, in float32."""

import random
from collections.abc import Callable

import torch
from torch import Tensor

from experiments.accuracy.oracle import Inputs
from torch_lot import LOTEmbedding, Measures, references


def _clusters(count: int, dim: int, members: Tensor) -> Tensor:
    centres = torch.randn(4, dim, generator=torch.Generator().manual_seed(dim))
    return centres[members] + random.choice([0.01, 0.1]) * torch.randn(count, dim)


def _features(count: int, dim: int) -> Tensor:
    return (torch.randn(count, 6) @ torch.randn(6, dim) + torch.randn(count, dim) + 1).relu()


def _sentinel(count: int, dim: int) -> Tensor:
    points = torch.randn(count, dim)
    points[0] = random.choice([1e3, 1e4])
    return points


POINTS: dict[str, Callable[[int, int], Tensor]] = {
    "Gaussian": torch.randn,
    "uniform": lambda n, d: torch.rand(n, d) * 3 + 10,
    "ReLU features": _features,
    "uneven clusters": lambda n, d: _clusters(n, d, (torch.rand(n) ** 2 * 4).long()),
    "equal clusters": lambda n, d: _clusters(n, d, torch.arange(n) % 4),
    "Cauchy": lambda n, d: torch.empty(n, d).cauchy_(),
    "log-normal": lambda n, d: (1.5 * torch.randn(n, d)).exp(),
    "sentinel": _sentinel,
}
WEIGHTS: dict[str, Callable[[int], Tensor]] = {
    "even": torch.ones,
    "random": lambda n: torch.rand(n) + 0.1,
    "four orders": lambda n: 10 ** (-4 * torch.rand(n)),
    "pixels": lambda n: (torch.rand(n) - 0.4).relu() + (torch.arange(n) < 4),
}
REFERENCES: dict[str, Callable[[Tensor, int], Measures]] = {
    "gaussian": lambda data, m: references.gaussian(m, data.shape[2]),
    "kmeans": references.kmeans,
    "barycenter": references.barycenter,
    "uneven": lambda data, m: Measures(
        data.flatten(0, 1)[None, -m:], 10 ** (-6 * torch.rand(1, m))
    ),
}
SIZES: dict[str, Callable[[int], int]] = {
    "equal": lambda m: m,
    "multiple": lambda m: m * random.choice([2, 3, 4]),
    "other": lambda m: random.randrange(max(m // 3, 10), 500),
}
DIMENSIONS = [1, 1, 2, 2, 2, 3, 3, 7, 32, 128, 768]


def problem(seed: int) -> tuple[dict[str, str], Inputs, Tensor]:
    """A problem's kinds; its inputs, with the default blur; and a gradient at its features."""
    random.seed(seed)
    torch.manual_seed(seed)
    kinds = {
        "points": random.choice(list(POINTS)),
        "weights": random.choice(["even", "even", *WEIGHTS]),
        "reference": random.choice(list(REFERENCES)),
        "sizes": random.choice(list(SIZES)),
    }
    dim, size = random.choice(DIMENSIONS), random.choice([12, 16, 32, 70, 70, 128])
    count = SIZES[kinds["sizes"]](size)
    data = torch.stack([POINTS[kinds["points"]](count, dim) for _ in range(5)])
    layer = LOTEmbedding(REFERENCES[kinds["reference"]](data[1:], size))
    given = layer.reference_points[0], layer.reference_weights[0], torch.tensor(layer.blur)
    inputs = Inputs(data[0], WEIGHTS[kinds["weights"]](count), *given)
    return kinds | {"dimensions": str(dim)}, inputs, torch.randn(size, dim)
