"""The sliced embedding against PyTransKit on images, and against fswlib and a sort on sets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, interpolate

from experiments import pytranskit_peers
from experiments.benchmarks.measure import duration, raced, timed
from experiments.common import arguments, mnist, table
from torch_lot import SlicedEmbedding

# Sets, members, dimensions, slices and quantiles.
SETS = [
    (32, 64, 32, 32, 16),
    (128, 192, 64, 64, 16),
    (32, 128, 384, 128, 8),
    (64, 1024, 3, 64, 32),
    (8, 32768, 7, 64, 32),
    (256, 1024, 1, 1, 32),
]


def decibels(found: Tensor, images: Tensor) -> str:
    """The mean peak signal-to-noise ratio, once both have mass 1 and no negative pixels."""
    found, images = (x.clamp_min(0).flatten(1) for x in (found, images))
    found, images = (x / x.sum(1, keepdim=True) for x in (found, images))
    ratios = images.amax(1).square() / (found - images).square().mean(1)
    return f"{10 * ratios.log10().mean():.1f} dB"


def pictures(images: Tensor, pool: Any, budget: float) -> list[str]:
    """Both take 45 angles, and as many quantiles as the diagonal has pixels."""
    (count, _, *grid), few = images.shape, images[:256]
    layer, leaf = SlicedEmbedding(2, 45, int(grid[0] * 2**0.5) + 1), images.clone().requires_grad_()
    own = timed(lambda: layer(images), budget)[0] / count
    both = timed(lambda: layer(leaf).sum().backward(), budget)[0] / count
    back, found = timed(lambda: layer.inverse(layer(few), grid), budget)
    cells = [f"{count} of {grid[0]} x {grid[1]}", duration(own), duration(both)]
    trip = f"{duration(back / len(few))}, {decibels(found, few)}"
    if pool is None:
        return [*cells, "", "", trip, ""]
    theirs = timed(lambda: pytranskit_peers.radon_cdt(pool, few), budget)[0] / len(few)
    back, found = timed(lambda: pytranskit_peers.radon_cdt(pool, few, back=True), budget)
    other = f"{duration(back / len(few))}, {decibels(torch.from_numpy(found), few)}"
    return [*cells, duration(theirs), f"{theirs / own:.0f}x", trip, other]


def sets(sizes: Sequence[int], budget: float) -> list[str]:
    """Each learns its directions. The plain sort is right only for equal weights and lengths."""
    *shape, slices, quantiles = sizes
    x, learnable = torch.randn(shape, requires_grad=True), shape[2] > 1
    layer = SlicedEmbedding(shape[2], slices, quantiles, learnable=learnable)

    def plain(x: Tensor) -> Tensor:
        means = adaptive_avg_pool1d((layer.directions @ x.mT).sort(2).values, quantiles)
        return means.flatten(1) / (slices * quantiles) ** 0.5

    poolings: list[Callable[[Tensor], Tensor]] = [layer, plain]
    if find_spec("fswlib"):
        from fswlib import FSWEmbedding

        options = {"flatten_cartesian_axes": True, "learnable_slices": learnable, "device": "cpu"}
        poolings.append(FSWEmbedding(shape[2], None, slices, quantiles, **options))
    with torch.no_grad():
        forward = raced([lambda f=f: f(x) for f in poolings], budget)
    step = raced([lambda f=f: f(x).square().sum().backward() for f in poolings], budget)
    ratios = [
        f"{a / forward[0]:.1f}x, {b / step[0]:.1f}x" for a, b in zip(forward, step, strict=True)
    ]
    gap = f"{(layer(x) - plain(x)).norm() / plain(x).norm():.0e}"
    name = "{} x {} x {}; {} x {}".format(*sizes)
    return [name, f"{duration(forward[0])}, {duration(step[0])}", *[*ratios, ""][1:3], gap]


def batches(digits: Tensor, side: int) -> Iterator[Tensor]:
    """The large pictures are enlarged digits."""
    large = interpolate(digits[:64], side, mode="bilinear")
    yield from (digits[:1], digits[:128], digits[:2048], large[:1], large[:8], large)


def main(argv: Sequence[str] | None = None) -> None:
    """Print both tables."""
    given = arguments(__doc__, argv, side=256, sets=len(SETS), budget=1.0)
    header = ["Images", "Forward, each", "With backward", "PyTransKit", "Over ours"]
    with pytranskit_peers.workers() if pytranskit_peers.INSTALLED else nullcontext() as pool:
        rows = (pictures(x, pool, given.budget) for x in batches(mnist(given.root)[0], given.side))
        table([*header, "There and back", "PyTransKit's"], rows)
    header = [
        "Sets x members x dim; slices x quantiles",
        "Forward, with backward",
        "torch.sort over ours",
    ]
    rows = (sets(each, given.budget) for each in SETS[: given.sets])
    table([*header, "fswlib over ours", "From torch.sort's"], rows)


if __name__ == "__main__":
    main()
