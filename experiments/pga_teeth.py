"""The principal geodesics of primate molars, seen from above and coloured by height."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import torch
from torch import Tensor

from experiments.common import arguments, clouds, save
from torch_lot import PGA, plot


def main(argv: Sequence[str] | None = None) -> Tensor:
    """Return the scores."""
    given = arguments(__doc__, argv, size=600, points=2000)
    teeth, genera = clouds(given.root, "teeth")
    teeth = [tooth[torch.randperm(len(tooth))[: given.points]] for tooth in teeth]
    model = PGA(2, given.size, seed=given.seed).fit(teeth)
    figure = plt.figure(figsize=(12, 3.6), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(5, 2))
    for component, axes in enumerate(left.subplots(2, 5)):
        plot.geodesic(model.geodesic(component, torch.linspace(0, 1, 5)), axes=axes)
        axes[0].set_ylabel(f"Component {component + 1}")
    scores, ax = model(teeth), right.subplots()
    ax.scatter(*scores.T, 14, genera, cmap="Dark2", vmin=0, vmax=7)
    ax.set(xlabel="Component 1", ylabel="Component 2", title="Scores, coloured by genus")
    save(figure, given.out, "pga_teeth")
    print("Residuals:", model.residuals.tolist())
    return scores


if __name__ == "__main__":
    main()
