"""A training step through the layer, against attention pooling with as many queries."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from experiments.benchmarks.measure import duration, percent, raced
from experiments.common import arguments, table
from experiments.pooling import features
from experiments.pooling.models import Attention
from torch_lot import LOTEmbedding, LOTPool

SHAPES = [
    (64, 49, 32, 16),
    (128, 30, 64, 16),
    (64, 256, 32, 64),
    (32, 197, 384, 32),
    (16, 128, 768, 64),
    (8, 4096, 256, 32),
    (32, 1024, 3, 128),
]
Job = tuple[str, Tensor, Tensor | None, int]  # a name, the input, its mask and the size


class FusedAttention(Attention):
    """The same by torch's fused kernel."""

    def forward(self, x: Tensor, index: None = None, mask: Tensor | None = None) -> Tensor:
        """Pool tokens ``(B, N, dim)``."""
        queries, keys = self.queries.expand(len(x), 1, -1, -1), x[:, None]
        mask = None if mask is None else mask[:, None, None]
        return scaled_dot_product_attention(queries, keys, keys, mask, scale=1).flatten(1)


def correlated(batch: int, count: int, dim: int, size: int) -> Job:
    """ReLU features of eight factors and some noise."""
    factors = torch.randn(batch, count, 8) @ torch.randn(8, dim) / 8**0.5
    x = (factors + torch.randn(batch, count, dim) / 2).relu()
    return str((batch, count, dim, size)), x, None, size


def pretrained(texts: Path) -> Iterator[Job]:
    """A CNN's map, and padded tokens."""
    yield "ResNet-18 map (32, 512, 7, 7), m = 16", features.resnet_maps(32), None, 16
    tokens = features.minilm_tokens(features.fortunes(texts)[0][::100][:64])
    x = pad_sequence(tokens, batch_first=True)
    yield f"MiniLM tokens {tuple(x.shape)}, m = 16", x, x.any(2), 16


def step(module: nn.Module, x: Tensor, mask: Tensor | None, slope: Tensor) -> tuple[Tensor, ...]:
    """The gradients by the input and all parameters."""
    tokens = x.flatten(2).mT if x.dim() == 4 else x
    return torch.autograd.grad(module(tokens, mask=mask), [x, *module.parameters()], slope)


def compare(
    name: str, x: Tensor, mask: Tensor | None, size: int, budget: float
) -> tuple[list[str], list[float]]:
    """A row of the table, and both layers' ratios."""
    dim = x.shape[1 if x.dim() == 4 else 2]
    modules = [LOTEmbedding(torch.randn(size, dim), learnable=True), LOTPool(dim, size)]
    modules += [Attention(dim, size), FusedAttention(dim, size)]
    slope = torch.randn(len(x), size * dim)
    steps = [partial(step, module, x.requires_grad_(), mask, slope) for module in modules]
    *ours, formula, fused = raced(steps, budget)
    rival, cells = min(formula, fused), []
    for module, seconds, run in zip(modules, ours, steps, strict=False):
        found = run()[:2]
        getattr(module.double(), "embedding", module).tol = 1e-9
        true = step(module, x.detach().double().requires_grad_(), mask, slope.double())
        error = max((a - b).norm() / b.norm() for a, b in zip(found, true, strict=False))
        cells += [f"{duration(seconds)} ({percent(error)})", f"{seconds / rival:.2f}"]
    return [name, duration(rival), *cells], [seconds / rival for seconds in ours]


def main(argv: Sequence[str] | None = None) -> None:
    """Print the table."""
    given = arguments(
        __doc__, argv, shapes=len(SHAPES), real=1, budget=4.0, texts=features.FORTUNES
    )

    def rows() -> Iterator[list[str]]:
        ratios = []
        for shape in SHAPES[: given.shapes]:
            row, own = compare(*correlated(*shape), given.budget)
            ratios.append(own)
            yield row
        first, second = (f"{geometric_mean(each):.2f}" for each in zip(*ratios, strict=True))
        yield ["Geometric mean", "", "", first, "", second]
        for job in pretrained(given.texts) if given.real else ():
            yield compare(*job, given.budget)[0]

    layers = ["`LOTEmbedding` (gradient error)", "Ratio", "`LOTPool` (gradient error)", "Ratio"]
    table(["(B, N, d, m)", "Attention", *layers], rows())


if __name__ == "__main__":
    main()
