"""Moosmueller and Cloninger's Figures 1-2: distances between shifted and scaled uniform squares."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import torch
from torch import Tensor

from experiments.common import all_distances, arguments, relative_errors, save, table
from torch_lot import LOTEmbedding, Measures, wasserstein_distance

STEP = 0.1  # of the grid on [-3, 3]^2
SQUARES = [(-2.8, -2.8, 12), (-2.6, 1.0, 16), (1.4, 1.6, 8), (1.0, -2.6, 18), (1.6, -0.2, 10)]
REFERENCE = (-0.7, -0.7, 15)  # a corner, and the grid points along a side


def square(x: float, y: float, side: int) -> Tensor:
    """The grid points of one square."""
    ticks = torch.arange(side, dtype=torch.float64) * STEP
    return torch.cartesian_prod(ticks + x, ticks + y)


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    """Return the greatest relative errors of LOT and of the triangle inequality."""
    given = arguments(__doc__, argv)
    targets, reference = [square(*each) for each in SQUARES], square(*REFERENCE)
    data, embedded = Measures.from_list(targets), LOTEmbedding(reference, blur=0)(targets)
    radii = wasserstein_distance(data, reference[None])
    matrices = {
        "W2, by linear program": all_distances(data),
        "LOT": torch.cdist(embedded, embedded),
        "Triangle inequality": (radii[:, None] + radii).fill_diagonal_(0),
    }
    figure, (left, *axes) = plt.subplots(1, 4, figsize=(12, 3), layout="constrained")
    left.scatter(*torch.cat(targets).T, 1)
    left.scatter(*reference.T, 1, "tab:red")
    left.set(xlim=(-3, 3), ylim=(-3, 3), aspect="equal", title="Uniforms; reference in red")
    for ax, (title, matrix) in zip(axes, matrices.items(), strict=True):
        image = ax.imshow(matrix.numpy(), vmin=0, vmax=2 * radii.max())
        ax.set_title(title)
    figure.colorbar(image)
    save(figure, given.out, "uniforms")
    true, *estimates = matrices.values()
    lot, triangle = (relative_errors(each, true).max().item() for each in estimates)
    table(
        ["Greatest relative error", "Ours", "Paper"],
        [("LOT", lot, 0.0049), ("Triangle", triangle, 0.9)],
    )
    return lot, triangle


if __name__ == "__main__":
    main()
