"""The principal geodesics of colour palettes, from crops of scikit-learn's two photographs."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_images
from torch import Tensor
from torchvision.transforms import RandomCrop

from experiments.common import arguments, save
from torch_lot import PGA


def main(argv: Sequence[str] | None = None) -> Tensor:
    """Return the residuals."""
    given = arguments(__doc__, argv, crops=100, size=64)
    photographs = [
        torch.tensor(each).permute(2, 0, 1) / 255 for each in load_sample_images().images
    ]
    crops = torch.stack([RandomCrop(128)(each) for each in photographs for _ in range(given.crops)])
    model = PGA(3, given.size, seed=given.seed).fit(crops[..., ::6, ::6].flatten(2).mT)
    order = model.reference.points[0].sum(1).argsort()
    figure, axes = plt.subplots(1, 3, figsize=(10, 2.4), layout="constrained")
    for component, ax in enumerate(axes):
        palettes = model.geodesic(component, torch.linspace(0, 1, 9)).points.detach()
        ax.imshow(palettes[:, order].clamp(0, 1).numpy(), aspect="auto", extent=(0, 1, 1, 0))
        ax.set(
            title=f"Component {component + 1}",
            xticks=[],
            xlabel="Palette, dark to light",
            ylabel="t",
        )
    save(figure, given.out, "pga_palettes")
    print("Residuals:", model.residuals.tolist())
    return model.residuals


if __name__ == "__main__":
    main()
