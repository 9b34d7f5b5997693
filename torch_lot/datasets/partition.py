"""Divide a data set's parts into splits, so that nothing held out was trained on."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..measures.validation import check_counts
from .source import Source
from .splits import folds, hold_out, ranks_in_class

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Plan:
    """See the arguments of the same names in :class:`~torch_lot.lightning.ImageDataModule`.

    ``fold`` is a number and a count: that fold of the training split then becomes the test split.
    """

    val_share: float
    test_share: float
    per_class: int | None = None
    test_per_class: int | None = None
    seed: int = 0
    fold: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        for share in (self.val_share, self.test_share):
            if not 0 <= share < 1:
                raise ValueError(f"A share to hold out must be in [0, 1), not {share}.")
        limits = {"per_class": self.per_class, "test_per_class": self.test_per_class}
        check_counts(**{name: limit for name, limit in limits.items() if limit is not None})

    def generator(self, stream: int = 0) -> torch.Generator:
        """One of several seeded streams."""
        return torch.Generator().manual_seed(self.seed + stream)


def labelled(labels: Tensor) -> Tensor:
    """Which samples have a class, or a number."""
    return ~labels.isnan() if labels.is_floating_point() else labels >= 0


@dataclass
class Partition:
    """The splits of a data set.

    Args:
        sources: Its parts.
        labels: Theirs: classes, negative for a sample that is left out; or numbers, and NaN.
        plan: How to divide the training part.
        known: The fingerprints in each split of an earlier fit. Those samples stay there.
        fitting: Whether other samples are divided by the plan. If not, they are for testing.
    """

    sources: dict[str, Source]
    labels: dict[str, Tensor]
    plan: Plan
    known: dict[str, Tensor]
    fitting: bool

    def part(self, split: str) -> str:
        """The part that a split's samples come from."""
        return split if split in self.sources and self.plan.fold is None else "train"

    def rows(self, split: str) -> Tensor:
        """A split's rows in its part."""
        if self.plan.fold is None:
            return self._limited(split)
        (fold, count), rows = self.plan.fold, self._limited("train")
        marks = self.sources["train"].fingerprints(rows)
        held = folds(self.labels["train"][rows], marks, count, self.plan.generator(2)) == fold
        return {"train": rows[~held], "test": rows[held]}.get(split, rows[:0])

    def marks(self) -> dict[str, Tensor]:
        """The fingerprints in each split of the training part, now or in an earlier fit."""
        source, none = self.sources["train"], torch.zeros(0, dtype=torch.int64)
        return {
            name: torch.cat([self.known.get(name, none), source.fingerprints(rows)]).unique()
            for name, rows in self._divided.items()
        }

    def overlap(self, split: str) -> int:
        """How many samples of the data set's own test or validation part are training samples."""
        if self.part(split) == "train":
            return 0
        marks = self.known if self.known and not self.fitting else self.marks()
        seen = torch.cat([marks[name] for name in ("train", "val") if name in marks])
        return int(torch.isin(self.sources[split].fingerprints(self.rows(split)), seen).sum())

    def conflicts(self) -> int:
        """How many samples of the training part have a copy with another label."""
        rows = self._kept("train")
        source = self.sources["train"]
        pairs = set(
            zip(source.fingerprints(rows).tolist(), source.labels[rows].tolist(), strict=True)
        )
        return len(pairs) - len({mark for mark, _ in pairs})

    def _kept(self, part: str) -> Tensor:
        return labelled(self.labels[part]).nonzero()[:, 0]

    def _strata(self, part: str) -> Tensor:
        labels = self.labels[part]
        return torch.zeros(len(labels), dtype=torch.int64) if labels.is_floating_point() else labels

    def _limited(self, split: str) -> Tensor:
        part = self.part(split)
        rows = self._divided[split] if part == "train" else self._kept(part)
        limit = {"train": self.plan.per_class, "test": self.plan.test_per_class}.get(split)
        if limit is None:
            return rows
        if self.labels[part].is_floating_point():
            raise ValueError("per_class and test_per_class need classes, not numbers as labels.")
        return rows[ranks_in_class(self.labels[part][rows], self.plan.generator(1)) < limit]

    @cached_property
    def _divided(self) -> dict[str, Tensor]:
        rows, generator = self._kept("train"), self.plan.generator()
        marks, strata = self.sources["train"].fingerprints(rows), self._strata("train")[rows]
        free, members = torch.ones_like(rows, dtype=torch.bool), {}
        for name in SPLITS:
            members[name] = free & torch.isin(marks, self.known.get(name, marks[:0]))
            free = free & ~members[name]
        # Format 1 did not record its test split, so there any other sample may have been in it.
        divide = not self.known or (self.fitting and "test" in self.known)
        for name, share in (("test", self.plan.test_share), ("val", self.plan.val_share)):
            if divide and name not in self.sources:
                held = free.clone()
                held[free] = hold_out(strata[free], marks[free], share, generator)
                members[name], free = members[name] | held, free & ~held
        members["train" if divide or "test" in self.sources else "test"] |= free
        return {name: rows[member] for name, member in members.items()}
