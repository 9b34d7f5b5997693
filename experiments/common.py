"""Arguments, data and output that the experiments share."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torchvision.utils import make_grid

from torch_lot import Measures, wasserstein_distance
from torch_lot.datasets.catalogue import torchvision_parts
from torch_lot.datasets.splits import ranks_in_class


def arguments(
    description: str | None, argv: Sequence[str] | None, **options: Any
) -> argparse.Namespace:
    """Parse ``--root``, ``--out``, ``--seed`` and options typed by their defaults; seed."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in (
        {"root": Path("data"), "out": Path("figures"), "seed": 0} | options
    ).items():
        if default is False:
            parser.add_argument("--" + name.replace("_", "-"), action="store_true")
            continue
        several = isinstance(default, list)
        kind = type(default[0] if several else default)
        flag, count = "--" + name.replace("_", "-"), "+" if several else None
        parser.add_argument(
            flag, type=kind, nargs=count, default=default, help=f"default: {default}"
        )
    parsed = parser.parse_args(argv)
    torch.manual_seed(parsed.seed)
    return parsed


def mnist(root: Path, train: bool = True) -> tuple[Tensor, Tensor]:
    """Images ``(B, 1, 28, 28)`` in [0, 1], and their labels."""
    dataset = torchvision_parts("MNIST", root, {})["train" if train else "test"]
    return dataset.data[:, None] / 255, dataset.targets


def clouds(root: Path, name: str) -> tuple[list[Tensor], Tensor]:
    """The clouds and labels in ``root/name.npz``, whose format docs/benchmarks.md gives."""
    with np.load(root / f"{name}.npz") as file:
        points, sizes = torch.from_numpy(file["points"]), np.diff(file["offsets"]).tolist()
        return list(points.split(sizes)), torch.from_numpy(file["labels"]).long()


def draw_per_class(labels: Tensor, count: int) -> Tensor:
    """The indices of up to ``count`` random samples of each class."""
    return (ranks_in_class(labels, torch.default_generator) < count).nonzero()[:, 0]


def all_distances(data: Measures) -> Tensor:
    """The matrix of exact W2 distances."""
    return torch.stack([wasserstein_distance(data, row) for row in data])


def relative_errors(estimates: Tensor, distances: Tensor) -> Tensor:
    """The errors of a matrix of distances, with zeros on the diagonal."""
    return (estimates / distances - 1).abs().fill_diagonal_(0)


def train(
    model: nn.Module, x: Tensor, labels: Tensor, steps: int, batch_size: int, lr: float
) -> nn.Module:
    """Adam on random batches with a one-cycle schedule; the model is left in evaluation mode."""
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, lr, total_steps=steps)
    for rows in torch.randint(len(x), (steps, batch_size)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def show(ax: Axes, images: Tensor, columns: int, title: str) -> None:
    """Tile images ``(B, 1, H, W)`` in one panel. A few very dense pixels do not dim the rest."""
    levels = images.flatten(1).quantile(0.98, 1).view(-1, 1, 1, 1)
    tiled = make_grid(images / levels, columns, padding=0)[0]
    ax.imshow(tiled.numpy(), cmap="gray_r", vmin=0, vmax=1)
    ax.set(xticks=[], yticks=[], title=title)


def save(figure: Figure, out: Path, name: str) -> None:
    """Write a matplotlib figure as ``out/name.png``."""
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / f"{name}.png", dpi=90)
    plt.close(figure)
    print(f"Wrote {out / name}.png")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, each row as soon as it is made."""
    print("\n| " + " | ".join(header) + " |\n|" + " --- |" * len(header))
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)
