"""The README's picture, and what a linear head on the embedding has learned."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import torch

from experiments.common import arguments, mnist, save
from torch_lot import LDA, LOTEmbedding, plot, references


def main(argv: Sequence[str] | None = None) -> None:
    """Write both figures."""
    given = arguments(__doc__, argv, images=5000)
    images, labels = (each[: given.images] for each in mnist(given.root))
    three, one = (images[labels == digit][0] for digit in (3, 1))
    figure = plt.figure(figsize=(10, 3), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(3, 7))
    plot.transport_map(LOTEmbedding(references.gaussian(40)), three[None], left.subplots())
    left.suptitle("An embedding is a map")
    layer, times = LOTEmbedding(references.gaussian(150)), torch.linspace(0, 1, 6)[:, None]
    ends = torch.stack([three.roll(-4, 2), one.roll(4, 2)])
    upper, lower = right.subplots(2, 6)
    plot.geodesic(layer.inverse(torch.lerp(*layer(ends), times)), (56, 56), upper, cmap="gray_r")
    for ax, image in zip(lower, torch.lerp(*ends, times[..., None]), strict=True):
        ax.imshow(image.numpy(), cmap="gray_r", vmax=1)
        ax.set(xticks=[], yticks=[])
    upper[0].set_ylabel("LOT")
    lower[0].set_ylabel("Pixels")
    right.suptitle("A straight line between two embeddings moves mass")
    save(figure, given.out, "overview")

    layer = LOTEmbedding(references.gaussian(200))
    embeddings = layer(images)
    weight = LDA(layer.out_features, 10).fit(embeddings, labels).weight
    save(
        plot.linear_head(layer, weight[:4], embeddings, (56, 56), cmap="gray_r"),
        given.out,
        "linear_head",
    )


if __name__ == "__main__":
    main()
