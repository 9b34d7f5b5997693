"""The default layer against POT and GeomLoss, and its gradients against unrolled Sinkhorn."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from experiments.benchmarks import peers
from experiments.benchmarks.measure import duration, errors, percent, timed
from experiments.common import arguments, clouds, mnist, table
from torch_lot import LOTEmbedding, Measures, as_measures, references
from torch_lot.functional import lot_embedding

SHAPES = [(64, 256, 32, 64), (32, 1024, 3, 128)]


def forward_row(name: str, x: Any, size: int, batch: int, sample: int) -> list[Any]:
    """Time ``x`` in batches; the peers, being slow, get its first ``sample`` measures."""
    data = as_measures(x)
    reference = references.gaussian(size, data.dim)
    layer, few = LOTEmbedding(reference), data[:sample]
    layer(x[:1])
    batches = [x[start : start + batch] for start in range(0, len(x), batch)]
    ours = timed(lambda: [layer(each) for each in batches], 3)[0] / len(x)
    rows, (target,) = peers.arrays(few), peers.arrays(reference)
    pot, exact = timed(lambda: peers.pot_maps(rows, target), 3)
    packed = [Measures.cat([few[k : k + 64]]) for k in range(0, len(few), 64)]
    padded = (
        [(part.points, part.weights) for part in packed]
        if size < 100
        else [(p.points, p.weights) for p in few]
    )
    alone, rough = timed(
        lambda: [peers.geomloss_maps(*each, reference, backend="tensorized") for each in padded]
    )
    maps = layer.transport(data).maps[:, 0]
    converged = LOTEmbedding(reference, tol=1e-7).transport(data.to(torch.float64)).maps[:, 0]
    return [
        name,
        f"{duration(ours)} ({percent(errors(maps, exact, few))})",
        f"{duration(pot / len(few))} (exact)",
        f"{duration(alone / len(few))} ({percent(errors(torch.cat(rough), exact, few))})",
        f"{pot / len(few) / ours:.0f}x",
        percent(errors(maps, converged, data).max()),
    ]


def gradient_rows(shapes: Sequence[Sequence[int]]) -> Iterator[list[Any]]:
    """Forward and backward, to the points and the reference."""
    for batch, count, dim, size in shapes:
        inputs = torch.randn(batch, count, dim), references.gaussian(size, dim).points[0]
        slope = torch.randn(batch, size * dim)

        def gradient(embed: Any, dtype: torch.dtype = torch.float32) -> Tensor:
            leaves = [each.to(dtype).requires_grad_() for each in inputs]  # noqa: B023
            return torch.autograd.grad(embed(*leaves), leaves, slope.to(dtype))[0]  # noqa: B023

        true = gradient(lambda x, y: lot_embedding(x, y, tol=1e-9), torch.float64)
        ours = timed(lambda: gradient(lot_embedding))
        theirs = timed(
            lambda: gradient(lambda x, y: peers.unrolled_maps(x, y).flatten(1) / len(y) ** 0.5)
        )
        cells = [
            f"{duration(t)} ({percent((g - true).norm() / true.norm())})" for t, g in (ours, theirs)
        ]
        yield [
            f"{batch} x {count} points, {dim}-D, m = {size}",
            *cells,
            f"{theirs[0] / ours[0]:.0f}x",
        ]


def main(argv: Sequence[str] | None = None) -> None:
    """Print both tables."""
    given = arguments(
        __doc__, argv, images=10_000, clouds=["teeth", "cytometry_hipc"], shapes=len(SHAPES)
    )
    images = mnist(given.root)[0][: given.images]
    jobs = [
        (f"MNIST, m = 70, batches of {batch:,}", images, 70, batch, 2000)
        for batch in (len(images), 64)
    ]
    jobs += [
        (f"{name}, m = 256", clouds(given.root, name)[0], 256, 1000, 8) for name in given.clouds
    ]
    header = [
        "Time a measure (error against exact)",
        "torch_lot",
        "POT",
        "GeomLoss alone",
        "POT / ours",
    ]
    table([*header, "Worst error against converged"], (forward_row(*job) for job in jobs))
    header = [
        "Forward and backward (gradient error)",
        "torch_lot",
        "100 unrolled iterations",
        "Ratio",
    ]
    table(header, gradient_rows(SHAPES[: given.shapes]))


if __name__ == "__main__":
    main()
