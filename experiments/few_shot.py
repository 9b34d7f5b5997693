"""All ten digits: test accuracy against images per class, beside PyTransKit and a small CNN."""

from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

from experiments import pytranskit_peers
from experiments.common import arguments, draw_per_class, mnist, save, table, train
from torch_lot import (
    Align,
    Edges,
    LOTEmbedding,
    NearestSubspace,
    SlicedEmbedding,
    Standardize,
    references,
)
from torch_lot.datasets.jitter import Jitter

SETTINGS = {"Plain": Jitter(), "Shifted and scaled": Jitter(canvas=40, scale=(0.6, 1.2), shift=1.0)}


def linear(features: Tensor, labels: Tensor) -> nn.Module:
    """Logistic regression on standardised features, by L-BFGS."""
    standardize = Standardize(features.shape[1]).fit(features)
    head = nn.Linear(features.shape[1], 10)
    features = standardize(features)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = nn.functional.cross_entropy(head(features), labels)
        value = value + head.weight.square().sum() / (2 * len(labels))
        value.backward()
        return value

    optimiser.step(loss)
    return nn.Sequential(standardize, head)


def cnn(images: Tensor, labels: Tensor, steps: int) -> nn.Module:
    """Three convolutions and a global maximum, which makes it blind to shifts."""
    layers: list[nn.Module] = []
    for before, after, side, stride in ((1, 16, 5, 2), (16, 32, 5, 2), (32, 64, 3, 1)):
        layers += [
            nn.Conv2d(before, after, side, stride, side // 2),
            nn.BatchNorm2d(after),
            nn.ReLU(),
        ]
    model = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return train(model, images, labels, steps, batch_size=32, lr=0.005)


def subspace(features: Tensor, labels: Tensor) -> nn.Module:
    """The nearest-subspace head."""
    return NearestSubspace(features.shape[1], 10).fit(features, labels)


def predictor(fit: Callable[..., nn.Module]) -> Callable[..., Tensor]:
    """From a function that fits a model, one that also predicts with it."""

    def predict(x: Tensor, labels: Tensor, unseen: Tensor) -> Tensor:
        model = fit(x, labels)
        with torch.no_grad():
            return torch.cat([model(part).argmax(1) for part in unseen.split(256)])

    return predict


def in_batches(*steps: nn.Module) -> Callable[[Tensor], Tensor]:
    """The modules in a row, on any number of images."""
    return lambda images: torch.cat([nn.Sequential(*steps)(part) for part in images.split(256)])


def radon_cdt(images: Tensor) -> Any:
    """PyTransKit's features."""
    with pytranskit_peers.workers() as pool:
        return pytranskit_peers.radon_cdt(pool, images)


def methods(steps: Sequence[int]) -> dict[str, tuple[Callable[..., Any], Callable[..., Tensor]]]:
    """Each one's features and its classifier. The first is configs/mnist_few_shot.yaml."""

    def network(x: Tensor, labels: Tensor) -> nn.Module:
        return cnn(x, labels, min(max(len(x), steps[0]), steps[-1]))

    found = {
        "Edges, sliced, subspace": (
            in_batches(Edges(), Align("shear"), SlicedEmbedding(4, 64, 12)),
            predictor(subspace),
        ),
        "Sliced, subspace": (
            in_batches(Align("shear"), SlicedEmbedding(2, 24, 16)),
            predictor(subspace),
        ),
        "LOT, linear": (LOTEmbedding(references.gaussian(70)), predictor(linear)),
        "Pixels, linear": (nn.Flatten(), predictor(linear)),
        "CNN": (nn.Identity(), predictor(network)),
    }
    peer = {"PyTransKit": (radon_cdt, pytranskit_peers.nearest_subspace)}
    return found | peer if pytranskit_peers.INSTALLED else found


def main(argv: Sequence[str] | None = None) -> Tensor:
    """Return accuracies as (setting, method, count). All methods get the same draws."""
    sizes = {"counts": [1, 4, 16, 64, 512], "draws": 10, "cnn_draws": 3, "steps": [200, 2000]}
    given = arguments(__doc__, argv, **sizes)
    (images, labels), (unseen, answers) = mnist(given.root), mnist(given.root, train=False)
    draws = [[draw_per_class(labels, n) for _ in range(given.draws)] for n in given.counts]
    used, named = torch.cat([torch.cat(each) for each in draws]).unique(), methods(given.steps)
    accuracy = torch.zeros(len(SETTINGS), len(named), len(given.counts))
    for setting, jitter in enumerate(SETTINGS.values()):
        moved = [jitter(x, jitter.draw(len(x))) for x in (images[used], unseen)]
        for row, (name, (embed, predict)) in enumerate(named.items()):
            x, test = map(embed, moved)
            for column, chosen in enumerate(draws):
                found = [
                    predict(x[torch.searchsorted(used, rows).tolist()], labels[rows], test)
                    for rows in chosen[: given.cnn_draws if name == "CNN" else None]
                ]
                accuracy[setting, row, column] = (
                    100 * (torch.stack(found) == answers).float().mean()
                )
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for ax, title, curves in zip(axes, SETTINGS, accuracy, strict=True):
        ax.semilogx(given.counts, curves.T, ".-", label=list(named))
        ax.set(title=title, xlabel="Training images a class", ylabel="Test accuracy, %")
        ax.set_xticks(given.counts, given.counts)
        ax.minorticks_off()
        table(
            [title, *map(str, given.counts)],
            ([k, *x] for k, x in zip(named, curves.tolist(), strict=True)),
        )
    axes[0].legend()
    save(figure, given.out, "few_shot")
    return accuracy


if __name__ == "__main__":
    main()
