"""Train one autoencoder of digits on each loss, and draw what they make of unseen ones."""

from collections.abc import Callable, Sequence

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

from experiments.common import arguments, mnist, save, show, table
from torch_lot import LOTEmbedding, references, sinkhorn_divergence, wasserstein_distance

LAYER = LOTEmbedding(references.gaussian(70))
LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "LOT distance": lambda x, y: (LAYER(x) - LAYER(y)).square().sum(1),
    "wasserstein_distance": lambda x, y: wasserstein_distance(x, y).square(),
    "sinkhorn_divergence": lambda x, y: 2 * sinkhorn_divergence(x, y, blur=1 / 28),
}


def trained(loss: Callable[[Tensor, Tensor], Tensor], images: Tensor, steps: int) -> nn.Module:
    """Sixteen numbers in the middle. The last layer starts at zero, so it brings no speckle."""
    torch.manual_seed(0)
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 16), nn.Linear(16, 256), nn.ReLU()]
    last = nn.Linear(256, 784)
    nn.init.zeros_(last.weight)
    nn.init.constant_(last.bias, -2)
    model = nn.Sequential(nn.Flatten(), *layers, last, nn.Softplus(), nn.Unflatten(1, (1, 28, 28)))
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.003, total_steps=steps)
    for rows in torch.randint(len(images), (steps, 32)):
        optimiser.zero_grad()
        loss(model(images[rows]), images[rows]).mean().backward()
        optimiser.step()
        schedule.step()
    return model


def roughness(images: Tensor) -> float:
    """The mean total variation of images of mass 1. Speckle raises it."""
    images = images / images.sum((2, 3), keepdim=True)
    return sum(images.diff(dim=axis).abs().sum().item() for axis in (2, 3)) / len(images)


def main(argv: Sequence[str] | None = None) -> dict[str, tuple[float, float]]:
    """Return each loss's mean W2 from the originals, in pixels, and its roughness."""
    given = arguments(__doc__, argv, steps=2000)
    images, unseen = mnist(given.root)[0], mnist(given.root, train=False)[0][:200]
    made = {
        name: trained(loss, images, given.steps)(unseen).detach() for name, loss in LOSSES.items()
    }
    made, scores = {"Test digits": unseen} | made, {}
    figure, axes = plt.subplots(len(made), figsize=(8, 4.2), layout="constrained")
    for ax, (name, found) in zip(axes, made.items(), strict=True):
        show(ax, found[:12], 12, name)
        scores[name] = 14 * wasserstein_distance(found, unseen).mean().item(), roughness(found)
    save(figure, given.out, "autoencoder")
    table(["Loss", "W2, pixels", "Total variation"], ([k, *x] for k, x in scores.items()))
    return scores


if __name__ == "__main__":
    main()
