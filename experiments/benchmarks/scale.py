"""Time and memory of a whole fit as the samples multiply, and of closed forms on wide features."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import RidgeCV
from torch import Tensor

from experiments.benchmarks.measure import duration, peak_memory, percent, raced
from experiments.common import arguments, mnist, table
from torch_lot import LDA, Ridge
from torch_lot.datasets.splits import Split
from torch_lot.lightning import LOTClassifier
from torch_lot.lightning.data import SplitDataModule
from torch_lot.nn.moments.store import BUDGET

QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


class Digits(SplitDataModule):
    """MNIST over and over, each image in a brightness of its own, so that no two are the same."""

    def __init__(
        self, train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor], count: int
    ) -> None:
        super().__init__(512, 0, BUDGET)
        self.fixed = {"train"}
        self.splits = {
            "train": Split(partial(self.varied, *train), torch.arange(count)),
            "test": Split(lambda rows: (test[0][rows], test[1][rows]), torch.arange(len(test[1]))),
        }

    @staticmethod
    def varied(images: Tensor, labels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each pass over the images bends their grey levels a little more."""
        chosen, bend = images[rows % len(images)], (rows // len(images) / 100).view(-1, 1, 1, 1)
        return chosen * (1 + bend * chosen), labels[rows % len(images)]


def fits(options: Any) -> Iterator[list[Any]]:
    """A row for each head and number of digits."""
    train, test = mnist(options.root), mnist(options.root, train=False)
    for head in ("lda", "logistic"):
        for count in (options.digits[0] // 10, *options.digits):
            data, model = Digits(train, test, count), LOTClassifier(head=head)
            trainer = Trainer(accelerator="cpu", max_epochs=3, enable_model_summary=False, **QUIET)
            start = time.perf_counter()
            memory = peak_memory(partial(trainer.fit, model, data))
            seconds = time.perf_counter() - start
            if count in options.digits:  # the first fit warms up
                accuracy = trainer.test(model, data, verbose=False)[0]["test_accuracy"]
                each, peak = duration(seconds / count), f"{memory:.0f} MiB"
                yield [head, f"{count:,}", duration(seconds), each, peak, percent(accuracy)]


def closed_forms(shapes: Sequence[str], budget: float) -> Iterator[list[Any]]:
    """Each head beside scikit-learn's fastest solver for it, with the score on new samples."""
    for shape in shapes:
        count, width = map(int, shape.split("x"))
        labels = torch.arange(2 * count) % 3
        x = (
            torch.randn(2 * count, width)
            + 4 * width**-0.5 * torch.randn(3, width)[labels] * (1 + width / count) ** 0.25
        )
        x, new, y, truth = x[:count], x[count:], labels[:count], labels[count:]
        lda = LinearDiscriminantAnalysis(solver="svd" if width > count else "lsqr")
        ridge = RidgeCV(alphas=torch.logspace(-2, 8, 31).numpy())
        for ours, peer, target in ((LDA(width, 3), lda, y), (Ridge(width), ridge, y.float())):
            calls = [partial(ours.fit, x, target), partial(peer.fit, x.numpy(), target.numpy())]
            times = raced(calls, budget)
            own = ours(new).argmax(1) if peer is lda else ours(new)[:, 0]
            errors = [
                (each - truth).square().float().mean().item()
                for each in (own, torch.from_numpy(peer.predict(new.numpy())))
            ]
            cells = [f"{duration(t)} ({error:.3f})" for t, error in zip(times, errors, strict=True)]
            yield [
                type(ours).__name__,
                f"{count:,} x {width:,}",
                *cells,
                f"{times[1] / times[0]:.2g}x",
            ]


def main(argv: Sequence[str] | None = None) -> None:
    """Print both tables."""
    options = arguments(
        __doc__,
        argv,
        digits=[60_000, 600_000, 1_800_000],
        shapes=["30x131072", "60000x140"],
        budget=2.0,
    )
    table(["Head", "Digits", "Fit", "A digit", "Peak memory", "Test accuracy"], fits(options))
    header = ["Head", "Samples x features", "torch_lot (squared error)", "scikit-learn", "Ratio"]
    table(header, closed_forms(options.shapes, options.budget))


if __name__ == "__main__":
    main()
