"""What the blur costs on MNIST: distance from the exact map, time, and a linear head's accuracy."""

from collections.abc import Sequence

import torch

from experiments.benchmarks.measure import duration, errors, percent, timed
from experiments.common import arguments, mnist, table
from experiments.few_shot import linear
from torch_lot import LOTEmbedding, as_measures, references


def main(argv: Sequence[str] | None = None) -> list[float]:
    """Train on four fifths of the images and score the rest; return the maps' errors."""
    given = arguments(__doc__, argv, images=25_000, blurs=[0.0, 0.01, 0.03, 0.1, 0.3, 1.0])
    images, labels = (each[: given.images] for each in mnist(given.root))
    split, few, rows, gaps = len(images) * 4 // 5, images[:500], [], []
    exact = LOTEmbedding(references.gaussian(70), blur=0).transport(few).maps[:, 0]
    for blur in given.blurs:
        layer = LOTEmbedding(references.gaussian(70), blur=blur)
        seconds, features = timed(lambda layer=layer: layer(images), 0.2)
        found = linear(features[:split], labels[:split])(features[split:]).argmax(1)
        gaps.append(errors(layer.transport(few).maps[:, 0], exact, as_measures(few)).mean().item())
        accuracy = percent((found == labels[split:]).to(torch.float32))
        rows.append([blur, percent(gaps[-1]), duration(seconds / len(images)), accuracy])
    table(["blur", "Error against exact", "Time an image", "Accuracy"], rows)
    return gaps


if __name__ == "__main__":
    main()
