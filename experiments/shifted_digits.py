"""Moosmueller and Cloninger's Figures 5-6: the error of LOT among shifted 1s and 2s."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import torch
from torch import Tensor

from experiments.common import (
    all_distances,
    arguments,
    draw_per_class,
    mnist,
    relative_errors,
    save,
    show,
    table,
)
from torch_lot import LOTEmbedding, as_measures, references

SHIFTS = [(0, 0), (-4, 3), (4, -4)]


def errors_among(pair: Tensor) -> tuple[Tensor, Tensor]:
    """The six shifted images, and the relative errors ``(6, 6)`` of their LOT distances."""
    padded = torch.nn.functional.pad(pair.double(), [4] * 4)
    images = torch.stack([digit.roll(shift, (1, 2)) for digit in padded for shift in SHIFTS])
    embedded = LOTEmbedding(references.gaussian(70), blur=0)(images)
    return images, relative_errors(
        torch.cdist(embedded, embedded), all_distances(as_measures(images))
    )


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    """Draw the first pair; return the medians, over all pairs, of the greatest errors."""
    given = arguments(__doc__, argv, pairs=50)
    images, labels = mnist(given.root)
    chosen = draw_per_class(labels, given.pairs)
    pairs = torch.stack([images[chosen][labels[chosen] == digit] for digit in (1, 2)], 1)
    results = [errors_among(pair) for pair in pairs]
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    show(left, results[0][0], 3, "Shifted 1s and 2s")
    figure.colorbar(right.imshow(results[0][1].numpy()))
    right.set_title("Relative error of LOT")
    save(figure, given.out, "shifted_digits")
    errors = torch.stack([matrix for _, matrix in results])
    within = torch.maximum(errors[:, :3, :3], errors[:, 3:, 3:]).amax((1, 2))
    between = errors[:, :3, 3:].amax((1, 2))
    table(
        [
            "Greatest relative error",
            "The pair drawn",
            f"Median of {len(pairs)} pairs",
            "Worst",
            "Paper, one pair",
        ],
        [
            (name, each[0].item(), each.median().item(), each.max().item(), paper)
            for name, each, paper in (("Within a class", within, 0), ("Between", between, 0.045))
        ],
    )
    return within.median().item(), between.median().item()


if __name__ == "__main__":
    main()
