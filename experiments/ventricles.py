"""Plant larger ventricles in half of some warped brains, and see what the discriminant finds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from experiments import brains
from experiments.common import arguments, save, table
from experiments.morphometry import accuracies
from torch_lot import LOTEmbedding, plot, references

CENTRE, WIDTHS = (0.0, 0.02), (0.17, 0.25)  # of the ventricles, across and down


def groups(brain: Tensor, count: int, growth: float, warp: float) -> tuple[Tensor, Tensor, Tensor]:
    """Warped copies, every other one with the growth; their labels; and what it changes alone."""
    offsets = brains.places(brain.shape[2:]) - torch.tensor(CENTRE)
    nearness = (-(offsets / torch.tensor(WIDTHS)).square().sum(-1, keepdim=True)).exp()
    grown = brains.moved(brain, (-growth * offsets * nearness)[None])
    labels = torch.arange(count) % 2
    images = brains.warped(torch.cat([brain, grown])[labels], warp)
    return images, labels, (grown / grown.sum() - brain / brain.sum())[0, 0]


def main(argv: Sequence[str] | None = None, brain: Tensor | None = None) -> dict[str, Tensor]:
    """Print how well each picture of the difference matches the planted one, and draw ours."""
    options = arguments(__doc__, argv, side=256, images=120, growth=0.35, warp=0.015)
    brain = brains.slices([92], options.side) if brain is None else brain
    images, labels, planted = groups(brain, options.images, options.growth, options.warp)
    layer, grid = LOTEmbedding(references.template(images)), images.shape[2:]
    features = layer(images)
    names = [("as it was", "grown")[label] for label in labels]
    figure = plot.discriminant(layer, features, names, grid, steps=(-1, 0, 1))
    panels = [torch.tensor(ax.images[0].get_array().data) for ax in figure.axes]
    save(figure, options.out, "ventricles")

    shares = images[:, 0] / images.sum((1, 2, 3))[:, None, None]
    differences = {
        "Discriminant": panels[-1],
        "Mean pixels": shares[1::2].mean(0) - shares[::2].mean(0),
    }
    offsets = (brains.places(grid) - torch.tensor(CENTRE)) / torch.tensor(WIDTHS)
    region = offsets.norm(dim=-1) < 1.5
    found = {
        name: torch.stack([
            torch.corrcoef(torch.stack([change.flatten(), planted.flatten()]))[0, 1],
            change[region].square().sum() / change.square().sum(),
        ])
        for name, change in differences.items()
    }  # fmt: skip
    header = ["Picture", "Correlation with the planted change", "Share of its energy in the region"]
    table(header, ([name, *scores.tolist()] for name, scores in found.items()))
    print(f"\nThe region is {region.sum() / (brain > 0).sum():.0%} of the brain.")
    print(
        "Cross-validated accuracy: {:.1%}; of pixels, {:.1%}.".format(
            *accuracies(images, labels, 3)
        )
    )
    return found


if __name__ == "__main__":
    main()
