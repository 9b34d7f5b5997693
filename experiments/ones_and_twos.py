"""Moosmueller and Cloninger's Figures 7-8: LDA of 1s against 2s from few training images."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from torch import Tensor

from experiments.common import arguments, draw_per_class, mnist, save, table
from torch_lot import LDA, LOTEmbedding, Measures, references

PAPER = {40: 0.13, 100: 0.02}
METHODS = {
    "LOT, shrinkage": ("lot", "auto"),
    "LOT, plain LDA": ("lot", 0),
    "Pixels, shrinkage": ("pixels", "auto"),
}


def gaussian_on_grid() -> Measures:
    """A Gaussian of deviation 2.5 pixels on the 69 grid points nearest to its centre."""
    points = references.grid((9, 9)).points[0] * 4.5
    points = points[points.norm(dim=1) < 4.6]
    return Measures(points[None] / 14, (points.square().sum(1) / (-2 * 2.5**2)).exp()[None])


def scatter(ax: Axes, head: LDA, features: Tensor, labels: Tensor) -> None:
    """Two classes have one discriminant; the other axis is the main direction of what is left."""
    first, centred = head.transform(features), features - features.mean(0)
    rest = centred - first @ torch.linalg.lstsq(first, centred).solution
    second = torch.linalg.svd(rest, full_matrices=False).U[:, 0]
    for label in (0, 1):
        ax.scatter(first[labels == label, 0], second[labels == label], 8, label=f"{label + 1}s")
    ax.set(xlabel="Discriminant", yticks=[])
    ax.legend()


def main(argv: Sequence[str] | None = None) -> Tensor:
    """Return the test errors as (method, N, run)."""
    given = arguments(__doc__, argv, counts=[40, 60, 80, 100], runs=50)
    layer, parts = LOTEmbedding(gaussian_on_grid(), blur=0), []
    for images, labels in (mnist(given.root, train) for train in (True, False)):
        kept = (labels == 1) | (labels == 2)
        parts.append(
            {
                "lot": layer(images[kept]),
                "pixels": images[kept].flatten(1),
                "labels": labels[kept] - 1,
            }
        )
    train, test = parts
    figure, (curves, *scatters) = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    errors = torch.zeros(len(METHODS), len(given.counts), given.runs)
    for column, count in enumerate(given.counts):
        for run in range(given.runs):
            seen = draw_per_class(train["labels"], count)
            unseen = draw_per_class(test["labels"], 100)
            for row, (kind, shrinkage) in enumerate(METHODS.values()):
                head = LDA(train[kind].shape[1], 2, shrinkage).fit(
                    train[kind][seen], train["labels"][seen]
                )
                features, labels = test[kind][unseen], test["labels"][unseen]
                errors[row, column, run] = (head(features).argmax(1) != labels).float().mean()
                if row == run == 0 and column in (0, len(given.counts) - 1):
                    scatter(scatters[column > 0], head, features, labels)
                    scatters[column > 0].set_title(f"Test images; {count} a class to train")
    for name, five in zip(METHODS, errors[..., :5], strict=True):
        curves.errorbar(given.counts, five.mean(1), five.std(1), label=name, capsize=3)
    curves.plot(list(PAPER), list(PAPER.values()), "k*", label="Paper")
    curves.set(xlabel="Training images a class", ylabel="Test error, 5 runs", ylim=(0, 0.3))
    curves.legend()
    save(figure, given.out, "ones_and_twos")
    cells = [
        [f"{e[:5].mean():.3f} ± {e[:5].std():.3f} ({e.mean():.3f})" for e in each]
        for each in errors
    ]
    header = [f"N: mean ± deviation of 5 runs (mean of {given.runs})", *METHODS, "Paper"]
    table(
        header,
        zip(given.counts, *cells, [PAPER.get(count, "") for count in given.counts], strict=True),
    )
    return errors


if __name__ == "__main__":
    main()
