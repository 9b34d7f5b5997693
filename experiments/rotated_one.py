"""Moosmueller and Cloninger's Figures 3-4: the error of LOT on a shifted 1 as it is rotated."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, functional

from experiments.common import arguments, mnist, save, show, table
from torch_lot import LOTEmbedding, references, wasserstein_distance


def main(argv: Sequence[str] | None = None) -> tuple[Tensor, Tensor]:
    """Return the absolute errors and the perturbations, by angle."""
    given = arguments(__doc__, argv)
    images, labels = mnist(given.root)
    ones = images[labels == 1]
    one = functional.pad(ones[torch.randint(len(ones), (1,))].double(), 6)
    angles = torch.arange(0, 46, 5.0)
    shifted = one.roll((3, 4), (2, 3))
    turned = torch.cat(
        [functional.rotate(shifted, angle, InterpolationMode.BILINEAR) for angle in angles.tolist()]
    )
    layer = LOTEmbedding(references.gaussian(70), blur=0)
    exact = wasserstein_distance(turned, one)
    errors = ((layer(turned) - layer(one)).norm(dim=1) - exact).abs()
    epsilon = (
        2 * (1 - angles.deg2rad().cos()).sqrt()
    )  # the Frobenius norm of rotation minus identity

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    show(
        left,
        torch.cat([one, turned[[0, 2, 4, 7, 9]]]),
        3,
        "A 1; shifted; turned by 10, 20, 35 and 45°",
    )
    for values, label in ((epsilon.sqrt(), "√ε"), (epsilon, "ε"), (errors, "|LOT - W2|")):
        right.semilogy(angles[1:], values[1:], ".-", label=label)
    right.set_xlabel("Angle in degrees")
    right.legend()
    save(figure, given.out, "rotated_one")
    columns = angles, errors, errors / exact, epsilon, epsilon.sqrt()
    table(["Angle", "Error", "Relative", "Epsilon", "Its root"], torch.stack(columns, 1).tolist())
    print("Paper: 0 without rotation, then rising, and always below epsilon and its root.")
    return errors, epsilon


if __name__ == "__main__":
    main()
