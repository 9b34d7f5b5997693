"""Time and memory on large inputs, how they grow, and GeomLoss's large-scale back ends."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from experiments.benchmarks import peers
from experiments.benchmarks.measure import duration, errors, peak_memory, percent, timed
from experiments.common import arguments, table
from torch_lot import LOTEmbedding, Measures, as_measures, references


def cost(name: str, x: Tensor, size: int) -> list[str]:
    """Forward alone, then forward and backward with its peak memory beyond the input."""
    layer = LOTEmbedding(references.gaussian(size, as_measures(x).dim), blur=0.1)
    forward, both = timed(lambda: layer(x), 0.2)[0], []

    def step() -> None:
        both.append(
            timed(lambda: layer(x.detach().requires_grad_()).square().sum().backward(), 0)[0]
        )

    memory = peak_memory(step)
    return [name, str(size), duration(forward), duration(both[0]), f"{memory:.0f} MiB"]


def against_geomloss(x: Tensor, size: int, scalings: Sequence[float]) -> Iterator[list[str]]:
    """GeomLoss has no tolerance, so it is shown at several values of its ``scaling``."""
    data, reference = Measures(x), references.gaussian(size, x.shape[2])
    right = LOTEmbedding(reference, tol=1e-6).transport(x.double()).maps[:, 0]
    ours, result = timed(lambda: LOTEmbedding(reference).transport(x))
    yield ["torch_lot", duration(ours), percent(errors(result.maps[:, 0], right, data)), ""]
    for backend in ("online", "multiscale"):
        peers.geomloss_maps(
            x[:, :2000], data[0].weights[:, :2000], reference, backend=backend
        )  # compiles
        for scaling in scalings:
            options = {"backend": backend, "scaling": scaling}
            seconds, maps = timed(
                lambda o=options: peers.geomloss_maps(x, data.weights, reference, **o), 0
            )
            name = f"GeomLoss {backend}, scaling={scaling}"
            yield [
                name,
                duration(seconds),
                percent(errors(maps, right, data)),
                f"{seconds / ours:.0f}x",
            ]


def growth(steps: int) -> float:
    """The MiB by which memory peaks above its settled level, over many training steps."""
    layer = LOTEmbedding(references.gaussian(16, 3), learnable=True)

    def train(count: int) -> None:
        for step in range(count):
            layer([torch.randn(20 + step % 200, 3), torch.randn(50, 3)]).sum().backward()

    train(200)
    return peak_memory(lambda: train(steps))


def main(argv: Sequence[str] | None = None) -> None:
    """Print both tables."""
    given = arguments(
        __doc__,
        argv,
        points=1_000_000,
        side=512,
        size=512,
        peer_points=100_000,
        scalings=[0.5, 0.9, 0.99],
        steps=10_000,
    )
    cloud, volume = torch.rand(1, given.points, 3) ** 2, round(given.side ** (2 / 3))
    jobs = [
        (f"1 x {n:,} points in 3-D", cloud[:, :n], given.size)
        for n in (given.points // 10, given.points)
    ]
    jobs.append(
        (f"{given.side} x {given.side} image", torch.rand(1, 1, given.side, given.side), given.size)
    )
    jobs.append((f"{volume}^3 volume", torch.rand(1, 1, volume, volume, volume), given.size))
    usual = given.side // 8
    for batch, count in ((usual, 1024), (10 * usual, 1024), (usual, 10_240)):
        jobs.append(
            (
                f"{batch} x {count:,} points in 3-D",
                torch.rand(batch, count, 3) ** 2,
                given.size // 4,
            )
        )
    for count in (100, given.points // 10):  # compiles the stored kernels, and the streamed ones
        cost("", cloud[:, :count], given.size)
    table(["Input", "m", "Forward", "With backward", "Peak memory"], (cost(*job) for job in jobs))
    print(f"\nOver {given.steps:,} steps, memory rose by at most {growth(given.steps):.1f} MiB.")
    header = [
        f"{given.peer_points:,} points, m = {given.size}",
        "Time",
        "Error against converged",
        "Ratio",
    ]
    table(header, against_geomloss(cloud[:, : given.peer_points], given.size, given.scalings))


if __name__ == "__main__":
    main()
