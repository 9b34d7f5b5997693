"""Data sets of ragged point clouds."""

from functools import partial
from typing import Any

import torch

from ..datasets.clouds import read_clouds
from ..datasets.splits import Split
from ..nn.moments.store import BUDGET
from .data import SplitDataModule


class CloudDataModule(SplitDataModule):
    """Your own data sets of clouds: anything indexable whose items suit :func:`collate_clouds`.

    Args:
        train: The training set.
        val: The validation set.
        test: The test set.
        predict: The set to predict; the test set by default.
        fixed: Whether the data sets give the same cloud each time, so that it can be embedded
            once. Leave it off if they draw random augmentations.
        batch_size: Clouds in a batch.
        num_workers: Processes that load them.
        cache_bytes: The memory for a split's embeddings. More go to a temporary file.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        fixed: bool = False,
        batch_size: int = 32,
        num_workers: int = 0,
        cache_bytes: int = BUDGET,
    ) -> None:
        super().__init__(batch_size, num_workers, cache_bytes)
        given = {
            "train": train,
            "val": val,
            "test": test,
            "predict": test if predict is None else predict,
        }
        for name, dataset in given.items():
            if dataset is not None:
                self.splits[name] = Split(partial(read_clouds, dataset), torch.arange(len(dataset)))
        self.fixed = set(self.splits) if fixed else set()
