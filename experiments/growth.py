"""Tell growth from movement: resize one population of cells, and shift one marker of another."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from sklearn.cluster import KMeans
from torch import Tensor

from experiments.common import arguments, clouds, save, table
from torch_lot import LOTEmbedding, Measures, UnbalancedEmbedding, references

FACTOR, SHIFT = 2.0, 0.5  # the growth; and the movement, in deviations of the marker


def changes(layer: LOTEmbedding, before: Tensor, after: Measures) -> tuple[Tensor, Tensor]:
    """How far ``(m, d)`` each reference point's map moves, and by what factor its mass grows."""
    first, second = (layer.inverse(layer(x)) for x in (before[None], after))
    return (second.points - first.points)[0], (second.weights / first.weights)[0]


def summary(moves: Tensor, growth: Tensor, weights: Tensor, inside: Tensor) -> list[float]:
    """The population's growth beside the rest's, its mean move, and the rest's RMS move."""
    own, rest = (weights * part / (weights * part).sum() for part in (inside, ~inside))
    ratio = (own @ growth) / (rest @ growth)
    return [ratio.item(), (own @ moves).norm().item(), (rest @ moves.square().sum(1)).sqrt().item()]


def draw(ax: Axes, cells: Tensor, starts: Tensor, moves: Tensor, growth: Tensor) -> object:
    """In the plane of two markers."""
    ax.scatter(*cells[:: len(cells) // 3000 + 1].T, s=1, c="0.8")
    ax.quiver(*starts.T, *moves.T, angles="xy", scale_units="xy", scale=1, width=0.004)
    colours = {"c": growth.log2(), "cmap": "coolwarm", "vmin": -1, "vmax": 1}
    return ax.scatter(*starts.T, s=22, edgecolors="0.3", linewidths=0.4, **colours)


def main(argv: Sequence[str] | None = None) -> np.ndarray:
    """Print each change as each layer reads it, a mean over the samples; draw the first sample."""
    options = arguments(__doc__, argv, clouds="cytometry_hipc", reaches=[0.3, 0.5, 1.0], size=70)
    found, titles = [], ["Balanced", *(f"Reach {reach:g}" for reach in options.reaches)]
    figure, axes = plt.subplots(
        2, 2, figsize=(8, 7), sharex=True, sharey=True, layout="constrained"
    )
    for number, cells in enumerate(clouds(options.root, options.clouds)[0]):
        cells = (cells - cells.mean(0)) / cells.std(0)
        gate = KMeans(4, n_init=3, random_state=0).fit(cells.numpy())
        chosen = int(np.bincount(gate.labels_).argsort()[1])
        reference, members = references.kmeans(cells[None], options.size), gate.labels_ == chosen
        starts, weights = reference.points[0], reference.weights[0]
        inside, members = (
            torch.tensor(gate.predict(starts.numpy()) == chosen),
            torch.tensor(members),
        )
        plane = torch.tensor(gate.cluster_centers_[chosen]).abs().argsort(descending=True)[:2]
        shifted = cells + SHIFT * members[:, None] * (torch.arange(cells.shape[1]) == plane[0])
        grown = Measures(cells[None], (1 + (FACTOR - 1) * members)[None])
        layers = [UnbalancedEmbedding(reference, reach=reach) for reach in options.reaches]
        for row, after in enumerate((grown, Measures(shifted[None]))):
            for column, layer in enumerate([LOTEmbedding(reference), *layers]):
                moves, growth = changes(layer, cells, after)
                found.append(summary(moves, growth, weights, inside))
                if number == 0 and column in (0, shown := (len(layers) + 1) // 2):
                    ax = axes[row, column // shown]
                    dots = draw(ax, cells[:, plane], starts[:, plane], moves[:, plane], growth)
                    ax.set(title=f"{titles[column]}: one population {['doubles', 'moves'][row]}")
    figure.colorbar(dots, ax=axes, shrink=0.6, label="log2 of the growth")
    save(figure, options.out, "growth")
    means = np.reshape(found, (-1, 2, len(titles), 3)).mean(0)
    header = ["Change", "Layer", "Growth", "Its move", "The others' move"]
    names = f"Grown {FACTOR:g}-fold", f"Moved by {SHIFT:g}"
    rows = ([names[k], title, *means[k, j]] for k in range(2) for j, title in enumerate(titles))
    table(header, rows)
    return means


if __name__ == "__main__":
    main()
