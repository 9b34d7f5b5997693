"""The barycenter against POT's, and PGA against Algorithm 1 written plainly on ``ot.emd``."""

from collections.abc import Sequence

import numpy as np
import ot
import torch

from experiments.benchmarks import peers
from experiments.benchmarks.measure import duration, timed
from experiments.benchmarks.peers import Cloud
from experiments.common import arguments, mnist, table
from torch_lot import PGA, as_measures, references, wasserstein_distance


def plain_pga(clouds: list[Cloud], reference: Cloud, steps: int, rate: float = 1.0) -> np.ndarray:
    """The fields ``(2, m, d)`` of the first component, on a thread pool, with K = 4.

    It stops when a step gains under 0.05%, as PGA does, though not in its first ten.
    """
    (y, b), grid = reference, np.linspace(0, 1, 5)
    v1, v2 = 1e-3 * np.random.default_rng(0).normal(size=(2, *y.shape))

    def nearest(cloud: Cloud) -> tuple[float, float, np.ndarray]:
        plans = [peers.pot_plan(cloud, (y - v1 + t * (v1 + v2), b)) for t in grid]
        k = np.argmin([cost for _, cost in plans])
        return plans[k][1], grid[k], plans[k][0].T @ cloud[0] / b[:, None]

    last = np.inf
    for step in range(steps):
        costs, t, maps = map(np.array, zip(*peers.threaded(nearest, clouds), strict=True))
        if step > 10 and costs.mean() > last * (1 - 5e-4):
            break
        last, t = costs.mean(), t[:, None, None]
        slopes = 2 * (y - v1 + t * (v1 + v2) - maps)
        n1, n2 = (np.sqrt(b @ np.square(v).sum(1)) for v in (v1, v2))
        omega = 2 * (b @ (v1 * v2).sum(1) - n1 * n2) * 0.1 / last
        v1, v2 = (
            v1 - rate * (((t - 1) * slopes).mean(0) + omega * (v2 - v1 * n2 / n1)),
            v2 - rate * ((t * slopes).mean(0) + omega * (v1 - v2 * n1 / n2)),
        )
        first, second = peers.pot_maps([(y - v1, b), (y + v2, b)], reference).numpy()
        v1, v2 = y - first, second - y
    return np.stack([v1, v2])


def main(argv: Sequence[str] | None = None) -> None:
    """Print the table. Both sides' results are scored in the same way."""
    given = arguments(__doc__, argv, digit=3, images=500, size=100, steps=100)
    images, labels = mnist(given.root)
    images = images[labels == given.digit][: given.images]
    clouds = peers.arrays(as_measures(images))
    start = peers.arrays(references.gaussian(given.size))[0][0]
    PGA(1, 9, progress=False).fit(images[:9])  # loads the kernels

    ours, reference = timed(lambda: references.barycenter(images, given.size))
    theirs, support = timed(
        lambda: ot.lp.free_support_barycenter(*map(list, zip(*clouds, strict=True)), start), 0
    )
    costs = [
        wasserstein_distance(images, each).square().mean()
        for each in (reference, torch.tensor(support)[None])
    ]
    rows = [("Barycenter", ours, theirs, *costs)]

    ours, model = timed(lambda: PGA(1, reference=reference, progress=False).fit(images))
    theirs, fields = timed(lambda: plain_pga(clouds, peers.arrays(reference)[0], given.steps), 0)
    model.v1.data[0], model.v2.data[0] = torch.from_numpy(fields)
    rows.append(
        ("PGA, first component", ours, theirs, model.residuals[0], model.residual(images)[0])
    )
    table(
        [
            f"{len(images)} digits, m = {given.size} (mean squared W2)",
            "torch_lot",
            "On POT",
            "Ratio",
        ],
        (
            [
                name,
                f"{duration(ours)} ({mine:.5f})",
                f"{duration(theirs)} ({other:.5f})",
                f"{theirs / ours:.0f}x",
            ]
            for name, ours, theirs, mine, other in rows
        ),
    )


if __name__ == "__main__":
    main()
