"""Fit a classifier on the emulated device through the interpreted kernels, and on the CPU."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from experiments.common import arguments, table
from experiments.emulation.device import emulate_device
from experiments.emulation.interpreter import interpret_launches
from experiments.emulation.strategy import make_strategy
from torch_lot.lightning import ImageDataModule, LOTClassifier

MAX_SCORE_ERROR = 0.01


class CacheLocation(Callback):
    """Records the device type of the cached training features."""

    device_type = ""

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Lightning's hook."""
        features, _ = trainer.datamodule.cache.stores["train"].read(slice(0, 1))
        self.device_type = features.device.type


def fit_and_predict(root: Path, digit_count: int, **options: Any) -> tuple[Tensor, Tensor, str]:
    """Train on 80% of the digits. Return the others' scores and labels, and the cache's device."""
    torch.manual_seed(0)
    counts = {"per_class": digit_count * 8 // 100, "test_per_class": digit_count * 2 // 100}
    data = ImageDataModule("MNIST", root, val_share=0, batch_size=64, **counts)
    model, location = LOTClassifier(10, size=70, backend="fused"), CacheLocation()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(
        max_epochs=10, callbacks=location, enable_checkpointing=False, **quiet, **options
    )
    trainer.fit(model, data)
    scores = torch.cat([batch["scores"].cpu() for batch in trainer.predict(model, data)])
    labels = torch.cat([labels for _, labels in data.test_dataloader()])
    return scores, labels, location.device_type


def main(argv: Sequence[str] | None = None) -> bool:
    """Print the comparison, and return whether the two fits agree."""
    options = arguments(__doc__, argv, digits=500)
    expected, labels, _ = fit_and_predict(options.root, options.digits, accelerator="cpu")
    with interpret_launches() as launches, emulate_device("cuda", uses_kernels=True):
        strategy = make_strategy("cuda")
        actual, _, cache_device = fit_and_predict(options.root, options.digits, strategy=strategy)
    predictions, error = actual.argmax(1), float((actual - expected).norm() / expected.norm())
    match_count = int((predictions == expected.argmax(1)).sum())
    results = {
        "Digits": options.digits,
        "Launches": len(launches),
        "Feature cache": cache_device,
        "Accuracy": f"{(predictions == labels).float().mean():.1%}",
        "Predictions equal to the CPU's": f"{match_count} of {len(labels)}",
        "Score error": f"{error:.2%}",
    }
    table(list(results), [list(results.values())])
    is_equal = match_count == len(labels) and error <= MAX_SCORE_ERROR
    return is_equal and cache_device == "cuda" and bool(launches)


if __name__ == "__main__":
    sys.exit(not main())
