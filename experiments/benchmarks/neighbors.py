"""Matrices of exact distances, and search among the digits, against a threaded loop on POT."""

import itertools
from collections.abc import Sequence

import ot
import torch
from torch import Tensor

from experiments.benchmarks.measure import duration, timed
from experiments.benchmarks.peers import threaded
from experiments.common import arguments, mnist, table
from torch_lot import (
    Measures,
    SlicedEmbedding,
    WassersteinNeighbors,
    as_measures,
    pairwise_wasserstein,
)


def by_pot(first: Measures, second: Measures, budget: float) -> tuple[float, Tensor]:
    """The seconds and the matrix. It is handed clouds without their blank pixels."""
    sides = [
        [
            (row.points[0].numpy(), row.weights[0].numpy())
            for row in Measures.cat([x.to(torch.float64)])
        ]
        for x in (first, second)
    ]

    def solve(pair: tuple) -> float:
        (x, a), (y, b) = pair
        return ot.emd2(a, b, ot.dist(x, y), numItermax=10**9) ** 0.5

    seconds, found = timed(lambda: threaded(solve, list(itertools.product(*sides))), budget)
    return seconds, torch.tensor(found, dtype=torch.float64).view(len(first), len(second))


def matrix(name: str, data: Measures, budget: float) -> list[str]:
    """The first half of the rows against the second, so that symmetry saves nothing."""
    first, second = data[: len(data) // 2], data[len(data) // 2 :]
    own, found = timed(lambda: pairwise_wasserstein(first, second), budget)
    other, expected = by_pot(first, second, budget)
    times = [duration(each / found.numel()) for each in (own, other)]
    return [name, *times, f"{other / own:.1f}x", f"{(found / expected - 1).abs().max():.0e}"]


def recall(data: Tensor, queries: Tensor, distances: Tensor) -> float:
    """Of the true nearest. Every sample is solved that a lower bound does not rule out.

    On evenly spread directions in the plane, W2 is at least root 2 times the sliced distance.
    """
    layer, hits = SlicedEmbedding(2, 16, 32), 0
    bounds = torch.cdist(layer(queries).double(), layer(data).double()) * 2**0.5
    for query, found, bound in zip(queries, distances, bounds, strict=True):
        exact = pairwise_wasserstein(query[None], data[bound <= 1.001 * found[-1]])[0]
        hits += int((found <= exact.kthvalue(len(found)).values * (1 + 1e-6)).sum())
    return hits / distances.numel()


def main(argv: Sequence[str] | None = None) -> float:
    """Print both tables, and return the recall."""
    given = arguments(__doc__, argv, rows=40, queries=200, budget=1.0)
    data, queries = mnist(given.root)[0], mnist(given.root, train=False)[0][-given.queries :]
    kinds = {
        "Digits": data[: given.rows],
        "20 points in 2-D": torch.randn(5 * given.rows, 20, 2),
        "512 points in 3-D": torch.randn(given.rows // 4, 512, 3),
        "10 to 300 points in 64-D": [
            torch.randn(n, 64) for n in torch.randint(10, 300, (given.rows,))
        ],
    }
    header = ["Measures", "A pair", "POT", "Over ours", "Worst relative gap"]
    table(header, (matrix(name, as_measures(x), given.budget) for name, x in kinds.items()))
    fitting, search = timed(lambda: WassersteinNeighbors().fit(data), 0.1)
    seconds, found = timed(lambda: search(queries), 0.1)
    sample = Measures.from_images(data[: 2 * given.rows])
    brute = by_pot(Measures.from_images(queries[:10]), sample, given.budget)[0]
    brute, seconds = brute / min(len(queries), 10) * len(data) / len(sample), seconds / len(queries)
    share = recall(data, queries, found.distances)
    row = [
        len(data),
        duration(fitting),
        duration(seconds),
        f"{share:.3f}",
        duration(brute),
        f"{brute / seconds:.0f}x",
    ]
    table(["Digits", "Fit", "A query", "Recall@10", "POT, scaled up", "Over ours"], [row])
    return share


if __name__ == "__main__":
    main()
