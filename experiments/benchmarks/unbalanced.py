"""The unbalanced embedding of digits, against POT and against our balanced one."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import call

import numpy as np
import ot
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from experiments.benchmarks.measure import duration, percent, raced, timed
from experiments.common import arguments, mnist, table
from torch_lot import LOTEmbedding, Measures, UnbalancedEmbedding, references

STOPS = [10 ** (-k / 2) for k in range(2, 13)]
METHODS = "sinkhorn", "sinkhorn_translation_invariant"


def pot(
    images: Tensor, layer: UnbalancedEmbedding, method: str, stop: float, threads: int = 1
) -> Tensor:
    """The layer's features from POT's plans, on lit pixels alone."""
    y, b = layer.reference_points[0].double().numpy(), layer.reference_weights[0].double().numpy()
    unit, measures = b @ np.linalg.norm(y - b @ y, axis=1), Measures.from_images(images)
    grid, prices = measures.points[0].double().numpy(), (layer.blur**2, layer.reach**2)
    costs = ot.dist(grid / unit, y / unit) / 2

    def one(a: np.ndarray) -> np.ndarray:
        lit = a > 0
        plan = ot.sinkhorn_unbalanced(
            a[lit], b, costs[lit], *prices, method, numItermax=10**4, stopThr=stop
        )
        mass = plan.sum(0)[:, None]
        moved = plan.T @ grid[lit] - mass * y
        return np.hstack([moved, 2**0.5 * layer.reach * unit * mass]) / b[:, None] ** 0.5

    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        return torch.tensor(
            np.stack(list(pool.map(one, measures.weights.double().numpy())))
        ).flatten(1)


def step(layer: LOTEmbedding, images: Tensor) -> None:
    """Forward, and backward to the pixels."""
    layer(images.clone().requires_grad_()).square().sum().backward()


def race(images: Tensor, reference: Measures, reach: float, budget: float) -> list[str]:
    """POT stops as early as our error allows, and has its faster method and thread count."""
    layer, balanced = UnbalancedEmbedding(reference, reach=reach), LOTEmbedding(reference)
    few = images[:8]
    right = pot(few, layer, METHODS[1], 1e-7)
    spread = (right - right.mean(0)).norm(dim=1).mean()

    def error(features: Tensor) -> Tensor:
        return (features[:8] - right).norm(dim=1).mean() / spread

    ours, options = error(layer(few)), []
    for method in METHODS:
        stop = next((x for x in STOPS if error(pot(few, layer, method, x)) <= ours), STOPS[-1])
        options += [(method, stop, count) for count in (1, torch.get_num_threads())]
    best = min(options, key=lambda each: timed(partial(pot, few, layer, *each), budget / 20)[0])
    own = [partial(run, x, images) for run in (call, step) for x in (layer, balanced)]
    *times, peer = raced([*own, partial(pot, images, layer, *best)], budget)
    return [
        f"{reach:g}",
        f"{duration(times[0])} ({percent(ours)})",
        f"{duration(peer)} ({percent(error(pot(few, layer, *best)))})",
        f"{peer / times[0]:.0f}x",
        f"{times[0] / times[1]:.2f}",
        f"{times[2] / times[3]:.2f}",
    ]


def rows(images: Tensor, reaches: Sequence[float], budget: float) -> Iterator[list[str]]:
    """A row for each reach."""
    reference = references.barycenter(images, 70)
    return (race(images, reference, reach, budget) for reach in reaches)


def main(argv: Sequence[str] | None = None) -> None:
    """Print the table. Errors are over the digits' mean distance from their mean."""
    given = arguments(__doc__, argv, rows=128, reaches=[0.1, 0.3, 1.0, 10.0], budget=4.0)
    images = mnist(given.root, train=False)[0][: given.rows]
    header = ["Reach", "torch_lot", "POT", "Speed-up", "Time over balanced", "With backward"]
    table(header, rows(images, given.reaches, given.budget))


if __name__ == "__main__":
    main()
