"""``blur=0`` against POT's exact solvers, and all pairwise distances against W2 for each pair."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from experiments.benchmarks import peers
from experiments.benchmarks.measure import duration, errors, percent, timed
from experiments.common import arguments, clouds, mnist, table
from torch_lot import LOTEmbedding, Measures, as_measures, references, wasserstein_distance


def row(name: str, x: Any, size: int, peer: Callable[..., Tensor] = peers.pot_maps) -> list[Any]:
    """Both sides solve all of ``x``."""
    data = as_measures(x)
    reference = references.gaussian(size, data.dim)
    layer = LOTEmbedding(reference, blur=0)
    rows = peers.arrays(data)
    (target,) = peers.arrays(reference)
    layer(x[:1])
    ours, features = timed(lambda: layer(x), 0.5)
    theirs, maps = timed(lambda: peer(rows, target), 0.3)
    gap = errors(features.view(maps.shape) * size**0.5, maps, data).median().item()
    return [
        name,
        size,
        duration(ours / len(x)),
        duration(theirs / len(x)),
        f"{theirs / ours:.1f}x",
        f"{gap:.0e}",
    ]


def pairwise(images: Tensor, sample: int) -> None:
    """LOT distances between all the images; W2 is timed on a sample of the pairs."""
    pairs = torch.combinations(torch.arange(len(images)))
    first, second = pairs[torch.randperm(len(pairs))[:sample]].T
    rows, share = peers.arrays(as_measures(images)), len(pairs) / len(first)
    jobs = [(rows[i], rows[j]) for i, j in zip(first, second, strict=True)]
    pot, costs = timed(lambda: peers.threaded(lambda job: peers.pot_plan(*job)[1], jobs))
    true = torch.tensor(costs).sqrt()
    own, distances = timed(lambda: wasserstein_distance(images[first], images[second]))
    results = [
        ("POT, each pair (estimated)", pot * share, true),
        ("wasserstein_distance, each pair (estimated)", own * share, distances),
    ]
    for blur in (0, 0.1):
        layer = LOTEmbedding(references.gaussian(70), blur=blur)
        seconds, matrix = timed(lambda layer=layer: torch.cdist(*[layer(images)] * 2))
        results.append((f"Embed at blur={blur}, then cdist", seconds, matrix[first, second]))
    table(
        [f"All distances among {len(images):,} digits", "Time", "Mean relative error"],
        (
            [name, duration(seconds), percent((found / true - 1).abs())]
            for name, seconds, found in results
        ),
    )


def main(argv: Sequence[str] | None = None) -> None:
    """Print both tables."""
    names = ["teeth", "cytometry_hipc", "cytometry_aml"]
    given = arguments(__doc__, argv, images=1000, signals=10_000, clouds=names, sizes=[64, 512])
    images = mnist(given.root)[0][: given.images]
    sets = {"MNIST": images} | {
        name: clouds(given.root, name)[0][: 4 if "hipc" in name else 16] for name in given.clouds
    }
    jobs = [("MNIST", images, 70)] + [
        (name, x, size) for name, x in sets.items() for size in given.sizes
    ]
    densities = Measures.from_images(torch.rand(given.signals, 1, 256))
    jobs.append(("1-D densities on 256 samples", densities, 256, peers.pot_line_maps))
    jobs.append(
        ("1-D sets of 256 samples", torch.randn(given.signals, 256, 1), 256, peers.pot_line_maps)
    )
    table(
        ["Time a measure", "m", "torch_lot", "POT", "Ratio", "Median gap between maps"],
        (row(*job) for job in jobs),
    )
    pairwise(images, 1000)


if __name__ == "__main__":
    main()
