"""Transport between grids: brain slices and volumes against a template, and the peers."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from experiments import brains
from experiments.benchmarks.measure import duration, peak_memory, timed
from experiments.common import arguments, table
from torch_lot import LOTEmbedding, Measures, references
from torch_lot.measures.lattice import Lattice
from torch_lot.solvers.entropic.geomloss import library
from torch_lot.solvers.entropic.grids.image import Image
from torch_lot.solvers.entropic.grids.kernel import Coupling


def problem(side: int, dim: int) -> tuple[Tensor, Measures]:
    """An image, and the template of others: slices 5 to 15 mm away, or warps of a volume."""
    if dim == 2:
        images = brains.slices([90, 75, 80, 85, 95, 100, 105], side)
        return images[:1], references.template(images[1:])
    images = brains.warped(brains.volume(side).expand(3, 1, -1, -1, -1), 0.025)
    return images[:1], references.template(images[1:])


def radius(measure: Measures, power: int) -> float:
    """The mean distance from the centre, or with power 2, the RMS one."""
    points, weights = measure.points[0].double(), measure.weights[0].double()
    return (weights @ (points - weights @ points).norm(dim=1) ** power).item() ** (1 / power)


class Judge:
    """Scores maps ``(m, d)`` against the converged ones, and by the picture that they give back."""

    def __init__(self, image: Tensor, template: Measures, blur: float | None = None) -> None:
        self.image, self.layer = image, LOTEmbedding(template, blur=blur)
        precise = LOTEmbedding(template, blur=self.layer.blur, tol=1e-7)
        self.right, self.roots = precise(image.double()), template.weights[0].sqrt()[:, None]

    def error(self, maps: Tensor) -> str:
        """In L2 of the template, over the image's RMS radius."""
        gap = ((maps * self.roots).flatten() - self.right).norm()
        return f"{100 * gap / radius(Measures.from_images(self.image), 2):.2g}%"

    def decibels(self, back: Tensor) -> str:
        """The peak signal-to-noise ratio of a picture of any total."""
        errors = back * (self.image.sum() / back.sum()) - self.image
        return f"{-10 * (errors.square().mean() / self.image.max() ** 2).log10():.1f} dB"

    def drawn(self, maps: Tensor) -> str:
        """That of the picture of some maps."""
        features = (maps * self.roots).float().reshape(1, -1)
        return self.decibels(self.layer.inverse(features).to_images(self.image.shape[2:]))


def ours(side: int, dim: int) -> list[Any]:
    """One row of the first table."""
    image, template = problem(side, dim)
    layer, leaf = LOTEmbedding(template), image.clone().requires_grad_()
    seconds, memory = timed(lambda: layer(image))[0], peak_memory(lambda: layer(image))
    both = timed(lambda: layer(leaf).square().sum().backward())[0]
    judge, maps = Judge(image, template), layer.transport(image).maps[0, 0]
    times = duration(seconds), duration(both), f"{memory:.0f} MiB"
    return [" x ".join([str(side)] * dim), *times, judge.error(maps), judge.drawn(maps)]


def geomloss(
    image: Tensor, template: Measures, blur: float, scaling: float
) -> tuple[float, Tensor]:
    """Its solver for images, on the same plan. Our kernel reads the maps off, outside the clock."""
    library()
    solve, side = (
        import_module("geomloss._legacy.sinkhorn_images").sinkhorn_divergence,
        image.shape[2],
    )
    weights = image / image.sum(), template.weights.view_as(image)
    blur *= (radius(Measures.from_images(image), 1) * radius(template, 1)) ** 0.5
    options = {"blur": blur / 2, "scaling": scaling, "debias": False, "potentials": True}
    solve(*weights, **options | {"scaling": 0.5})  # KeOps compiles
    seconds, (_, potential) = timed(partial(solve, *weights, **options))
    lattice = Lattice((1 / side - 1,) * 2, (2 / side,) * 2, (side, side))
    coupling = Coupling(*(Image(lattice, x[0, 0].double()) for x in weights), blur, torch.float64)
    coupling.fix(potential.view(side, side).double() / (blur / 2) ** 2)
    return seconds, coupling.at_reference(lattice.points(image.device)).flatten(1).T


def pytranskit(judge: Judge, template: Measures) -> Iterator[list[Any]]:
    """CLOT, with its own inverse. It needs positive pixels, and a rate that suits the images."""
    from pytranskit.optrans.continuous.clot import CLOT

    start, end = (x.double().view(judge.image.shape[2:]) for x in (template.weights, judge.image))
    start, end = ((x / x.max() + 0.05) / (x / x.max() + 0.05).mean() for x in (start, end))
    for rate in (1e-2, 1e-4, 1e-6):
        model = CLOT(lr=rate, momentum=0.9, tol=1e-5)
        seconds, _ = timed(partial(model.forward, start.numpy(), end.numpy()))
        back = torch.from_numpy(model.apply_inverse_map(model.transport_map_, start.numpy()))
        maps = (torch.from_numpy(model.transport_map_).flatten(1).T + 0.5) * 2 / len(start) - 1
        picture = judge.decibels((back - end.min()).clamp_min(0))
        yield [f"PyTransKit CLOT, lr={rate:g}", seconds, judge.error(maps), picture]


def peers(options: Any) -> Iterator[list[Any]]:
    """The second table. GeomLoss takes no blur under a pixel, so it has a race of its own there."""
    image, template = problem(options.peer_side, 2)
    spread = (radius(Measures.from_images(image), 1) * radius(template, 1)) ** 0.5
    usual, wide = Judge(image, template), Judge(image, template, 2.001 / image.shape[2] / spread)

    def scored(name: str, judge: Judge, seconds: float, maps: Tensor) -> list[Any]:
        return [name, seconds, judge.error(maps), judge.drawn(maps)]

    def solved(layer: LOTEmbedding) -> tuple[float, Tensor]:
        return timed(lambda: layer.transport(image).maps[0, 0])

    yield scored("torch_lot", usual, *solved(usual.layer))
    points = LOTEmbedding(template, backend="fused", max_iter=options.steps)
    yield scored(f"Our point solver, {options.steps} steps", usual, *solved(points))
    if find_spec("pytranskit"):
        yield from pytranskit(usual, template)
    yield scored("torch_lot, at a blur of a pixel", wide, *solved(wide.layer))
    for scaling in options.scalings:
        found = geomloss(image, template, wide.layer.blur, scaling)
        yield scored(f"GeomLoss, scaling={scaling}", wide, *found)


def raced(rows: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """With each time over that of our last row."""
    own = 1.0
    for name, seconds, *rest in rows:
        own = seconds if name.startswith("torch_lot") else own
        yield [name, duration(seconds), *rest, f"{seconds / own:.0f}x"]


def main(argv: Sequence[str] | None = None) -> None:
    """Print both tables."""
    sizes = {"sides": [128, 256, 512], "volumes": [128], "peer_side": 256}
    options = arguments(__doc__, argv, **sizes, scalings=[0.5, 0.9, 0.98], steps=100)
    shapes = [(side, 2) for side in options.sides] + [(side, 3) for side in options.volumes]
    header = ["Grid", "Forward", "With backward", "Memory", "Error", "Round trip"]
    table(header, (ours(*shape) for shape in shapes))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the point solver is stopped short
        table(["Solver", "Time", "Error", "Round trip", "Over ours"], raced(peers(options)))


if __name__ == "__main__":
    main()
