"""A quiet trainer, and small data for it."""

import torch
from lightning.pytorch import Trainer

from torch_lot.lightning import ImageDataModule


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(
        **quiet | {"accelerator": "cpu", "max_epochs": 8, "enable_checkpointing": False} | options
    )


def score(model, data, metric="accuracy"):
    return trainer().test(model, data, verbose=False)[0][f"test_{metric}"]


def digits(**options):
    return ImageDataModule("digits", classes=[0, 1, 2], batch_size=32, **options)


def blobs(count):
    return [(torch.randn(20 + k % 9, 3) * (1 + 2 * (k % 2)), k % 2) for k in range(count)]
