"""What the data modules share: loaders over splits that are read a batch at a time."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from ..datasets.splits import Batch, Split
from ..measures.hosting import is_hosted
from ..measures.validation import check_counts
from .cache import FeatureCache, Sealed


class _Staying(NamedTuple):
    """A batch that stays on the CPU, in its own precision, since its transport is done there."""

    inputs: Any
    labels: Any

    def to(self, *_: Any, **__: Any) -> "_Staying":
        """Lightning's way to move it."""
        return self


def _staying(collate: Callable[[Batch], Any], batch: Batch) -> _Staying:
    return _Staying(*collate(batch))


def _whole(batch: Batch) -> Batch:
    return batch


def _with_sealed_numbers(batch: Batch) -> tuple[Any, Tensor | Sealed]:
    return batch[0], Sealed(batch[1]) if batch[1].is_floating_point() else batch[1]


class SplitDataModule(LightningDataModule):
    """Serves ``splits``, which a subclass fills in, or the features that a model has cached."""

    def __init__(self, batch_size: int | None, num_workers: int, cache_bytes: int) -> None:
        super().__init__()
        if batch_size is not None:
            check_counts(batch_size=batch_size)
        if cache_bytes < 0:
            raise ValueError(f"cache_bytes cannot be negative, but is {cache_bytes}.")
        self.batch_size, self.num_workers, self.cache_bytes = batch_size, num_workers, cache_bytes
        self.fixed: set[str] = set()  # the splits whose samples are the same in every epoch
        self.cache = FeatureCache()
        self.seals_labels = False  # a model in half precision asks for that

    @cached_property
    def splits(self) -> dict[str, Split]:
        """``"train"``, ``"val"``, ``"test"`` and ``"predict"``, or some of them."""
        return {}

    def teardown(self, stage: str) -> None:
        """Lightning's hook."""
        self.cache, self.seals_labels = FeatureCache(), False

    def on_exception(self, exception: BaseException) -> None:
        """Lightning's hook."""
        self.teardown("fit")

    def read(self, name: str, rows: Tensor) -> DataLoader[Any]:
        """Batches of some rows of a split, in the order given, whatever the process's rank."""
        split = self._split(name)
        return self._loader(Split(split.read, split.index[rows]), self.num_workers)

    def share(self, name: str) -> Tensor:
        """The rows of a split that are this process's. Together they hold each sample once."""
        trainer, count = self.trainer, len(self._split(name))
        rank, ranks = (0, 1) if trainer is None else (trainer.global_rank, trainer.world_size)
        if count < ranks:
            raise ValueError(f"There are fewer {name} samples ({count}) than processes.")
        return torch.arange(rank, count, ranks)

    def train_dataloader(self) -> DataLoader[Any]:
        """Lightning's hook."""
        if "train" not in self.cache.stores or self.trainer is None:
            return self._serve(self._split("train"), self.num_workers, shuffle=True)
        steps = -(-len(self._split("train")) // self.trainer.world_size)  # the same for all
        return self._serve(self.cache.split("train", steps), 0, shuffle=True, shared_out=True)

    def val_dataloader(self) -> Iterable[Any]:
        """Lightning's hook. It warns of an empty list, but needs a length to take a share."""
        if len(self.splits.get("val", ())):
            return self._scored("val")
        return iter(()) if self.trainer is not None and self.trainer.limit_val_batches >= 1 else []

    def test_dataloader(self) -> DataLoader[Any]:
        """Lightning's hook."""
        return self._scored("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        """Lightning's hook."""
        self.share("predict")
        return self._loader(self._split("predict"), self.num_workers)

    def _split(self, name: str) -> Split:
        if not len(self.splits.get(name, ())):
            raise ValueError(f"This {type(self).__name__} has no {name} samples.{self._why_none()}")
        return self.splits[name]

    def _why_none(self) -> str:
        return ""

    def _scored(self, name: str) -> DataLoader[Any]:
        """Lightning would pad the processes' shares with repeats, which skews the metrics."""
        split, rows = self._split(name), self.share(name)
        if name in self.cache.stores:
            return self._serve(self.cache.split(name, len(rows)), 0, shared_out=True)
        return self._serve(Split(split.read, split.index[rows]), self.num_workers, shared_out=True)

    def _serve(
        self, split: Split, workers: int, shuffle: bool = False, shared_out: bool = False
    ) -> DataLoader[Any]:
        order: dict[str, Any] = {"shuffle": shuffle}
        if shared_out and self.trainer is not None and self.trainer.world_size > 1:
            # Lightning leaves a DistributedSampler in place, and this one draws the whole share.
            order = {
                "sampler": DistributedSampler(split, 1, 0, shuffle, torch.initial_seed() % 2**31)
            }
        collate = _with_sealed_numbers if self.seals_labels else _whole
        return self._loader(split, workers, collate_fn=collate, **order)

    def _default_batch_size(self) -> int:
        return 32

    def _loader(self, split: Split, workers: int, **options: Any) -> DataLoader[Any]:
        size = self.batch_size or self._default_batch_size()
        collate = options.setdefault("collate_fn", _whole)
        if self.trainer is not None and is_hosted(self.trainer.strategy.root_device):
            options["collate_fn"] = partial(_staying, collate)
        return DataLoader(split, batch_size=size, num_workers=workers, **options)
