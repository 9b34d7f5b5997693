"""Embed fixed samples once, and serve their features for the rest of a fit."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from ..datasets.splits import Batch, Split
from ..nn.moments.store import Store


class Sealed:
    """A tensor that Lightning moves to the device, but does not round to half precision."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Lightning's way to move it."""
        return type(self)(self.tensor.to(*args, **kwargs))


class Embedded(Sealed):
    """Stands in a batch for inputs that have been embedded already."""


def unsealed(labels: Tensor | Sealed) -> Tensor:
    """The tensor itself."""
    return labels.tensor if isinstance(labels, Sealed) else labels


class FeatureCache:
    """A store for this process's share of some splits.

    Lightning makes its loaders before the reference is fitted. So the stores start empty, and
    are filled before the first batch is drawn.
    """

    def __init__(self, names: Iterable[str] = (), budget: int = 0) -> None:
        self.stores = {name: Store(budget) for name in names}

    def split(self, name: str, length: int) -> Split:
        """A store's rows, with its first ones again if there are fewer than ``length``."""
        store = self.stores[name]

        def read(rows: Tensor) -> Batch:
            features, labels = store.read(rows % len(store))
            return Embedded(features), labels

        return Split(read, torch.arange(length))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy, such as a worker gets, has no use for the features."""
        return FeatureCache, ()
