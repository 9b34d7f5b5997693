"""Go through the training data before training does, as Lightning itself would."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.hooks import DataHooks
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..datasets.splits import Batch
from .data import SplitDataModule

HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def _overrides(holder: object, name: str, base: type = DataHooks) -> bool:
    method = getattr(holder, name, None)
    return method is not None and getattr(method, "__func__", method) is not getattr(base, name)


class Feed:
    """The batches of a fit.

    Attributes:
        data: The data module, if its splits are what the trainer is served. If not, there is only
            the trainer's own loader.
    """

    def __init__(self, model: LightningModule) -> None:
        self.model, self.trainer = model, model.trainer
        self._module: Any = getattr(self.trainer, "datamodule", None)
        loaders = "train_dataloader", "val_dataloader"
        own = isinstance(self._module, SplitDataModule) and not any(
            _overrides(self._module, name, SplitDataModule) for name in loaders
        )
        self.data: SplitDataModule | None = self._module if own else None

    def has_hooks(self) -> bool:
        """Whether batches are changed on their way, perhaps at random. Then none is cached."""
        return any(_overrides(each, name) for each in (self._module, self.model) for name in HOOKS)

    def shuffled(self) -> Iterator[Batch]:
        """Training batches for one process to sample."""
        if self.data is None:
            return self._delivered(self._loader())
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(len(self.data.splits["train"]), generator=generator)
        return self._delivered(self.data.read("train", order))

    def share(self, name: str) -> Iterator[Batch]:
        """This process's batches of a split."""
        batches = (
            self._loader() if self.data is None else self.data.read(name, self.data.share(name))
        )
        quiet = self.trainer.progress_bar_callback is None or not self.trainer.is_global_zero
        return self._delivered(tqdm(batches, f"Embedding {name}", delay=1, disable=quiet))

    def rewind(self) -> None:
        """Persistent workers serve a single iterator, which the trainer holds already."""
        loader = self.trainer.train_dataloader
        if self.data is None and isinstance(loader, DataLoader) and loader.persistent_workers:
            iter(loader)

    def _loader(self) -> Iterable[Any]:
        loader: Any = self.trainer.train_dataloader
        if isinstance(loader, Iterator):
            raise ValueError(
                "The training data is read more than once, so it cannot be an iterator."
            )
        return loader

    def _delivered(self, batches: Iterable[Any]) -> Iterator[Batch]:
        holder = self._module if _overrides(self._module, HOOKS[0]) else self.model
        for batch in batches:
            converted = self.trainer.precision_plugin.convert_input(batch)
            if self.data is not None:  # it serves its labels unrounded
                converted = getattr(batch, "_make", tuple)((converted[0], batch[1]))
            batch = holder.on_before_batch_transfer(converted, 0)
            yield self.trainer.strategy.batch_to_device(batch, dataloader_idx=0)
