"""Forward and backward through the Sinkhorn divergence, against GeomLoss."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from experiments.benchmarks.measure import duration, percent, timed
from experiments.common import arguments, mnist, table
from torch_lot import sinkhorn_divergence
from torch_lot.solvers.entropic.geomloss import library

Loss = Callable[[Tensor, Tensor], Tensor]


def gradient(loss: Loss, first: Tensor, second: Tensor) -> Tensor:
    """By the first side's points or pixels, a row for each sample."""
    leaf = first.clone().requires_grad_()
    return torch.autograd.grad(loss(leaf, second).sum(), leaf)[0].flatten(1)


def geomloss(first: Tensor, second: Tensor, blur: float, scaling: float) -> Tensor:
    """Its solver for images takes a unit square whose side is a power of two, and mass 1."""
    if first.dim() == 3:
        return library().SamplesLoss(blur=blur, scaling=scaling)(first, second)
    solve = import_module(f"{library().__name__}._legacy.sinkhorn_images").sinkhorn_divergence
    side, canvas = first.shape[2], 1 << (first.shape[2] - 1).bit_length()
    images = (pad(x / x.sum((2, 3), keepdim=True), (0, canvas - side) * 2) for x in (first, second))
    length = 2 * canvas / side  # of that square, in our units
    return solve(*images, blur=blur / length, scaling=scaling) * length**2


def race(
    name: str, first: Tensor, second: Tensor, blur: float, scalings: Sequence[float]
) -> Iterator[list[str]]:
    """The right gradient is ours in float64, at a ten-thousandth of the tolerance."""
    ours = partial(sinkhorn_divergence, blur=blur)
    right = gradient(partial(ours, tol=1e-7), first[:8].double(), second[:8].double())
    gradient(partial(geomloss, blur=blur, scaling=0.5), first[:2], second[:2])  # KeOps compiles
    losses = {f"GeomLoss, scaling={x}": partial(geomloss, blur=blur, scaling=x) for x in scalings}
    own = None
    for solver, loss in ({"torch_lot": ours} | losses).items():
        seconds, found = timed(partial(gradient, loss, first, second), 0.5)
        own, error = own or seconds, (found[:8] - right).norm(dim=1) / right.norm(dim=1)
        yield [name, solver, duration(seconds), percent(error), f"{seconds / own:.1f}x"]


def main(argv: Sequence[str] | None = None) -> None:
    """Print the table."""
    given = arguments(__doc__, argv, rows=64, points=512, side=128, scalings=[0.5, 0.9])
    digits, rows, side = mnist(given.root, train=False)[0], given.rows, given.side
    large = interpolate(digits[-rows // 4 :], side, mode="bilinear")
    clouds = torch.rand(rows, given.points, 3), torch.randn(rows, given.points, 3) * 0.3
    problems = [
        (f"{rows} x {given.points} points in 3-D", *clouds, 0.05),
        (f"{rows} x 28 x 28", *digits[: 2 * rows].chunk(2), 2 / 28),
        (f"{rows // 8} x {side} x {side}", *large.chunk(2), 2 / side),
    ]
    header = ["Batch", "Solver", "Time", "Gradient's error", "Over ours"]
    table(header, (row for each in problems for row in race(*each, given.scalings)))


if __name__ == "__main__":
    main()
