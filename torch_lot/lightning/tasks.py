"""What differs between classifying and regressing: the head, the labels, the loss, the metrics."""

from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError, MeanMetric, MeanSquaredError, Metric, R2Score
from torchmetrics.classification import MulticlassAccuracy

from ..measures.hosting import on_host
from ..measures.validation import check_classes, check_counts, check_targets
from ..nn import LDA, NearestSubspace, Ridge, Standardize
from ..nn.moments.rows import Rows

STAGES = ("val", "test")
CLOSED = ("lda", "subspace", "ridge")  # the heads that have a closed form
Head = nn.Linear | NearestSubspace


class Task(nn.Module):
    """Targets are labels as the head learns them, and outputs are what the head gives."""

    name: str
    heads: tuple[str, ...]
    headline: str  # the metric for the progress bar

    def __init__(self, outputs: int, head: str) -> None:
        super().__init__()
        if head not in self.heads:
            raise ValueError(f"head must be one of {list(self.heads)}, not {head!r}.")
        self.outputs, self.head, self.closed = outputs, head, head in CLOSED
        self.metrics: Any = nn.ModuleDict(
            {f"{stage}_{k}": each for stage in STAGES for k, each in self._metrics().items()}
        )

    def _metrics(self) -> dict[str, Metric]:
        raise NotImplementedError

    def closed_head(self, features: int) -> Head:
        """The head that has a closed form."""
        raise NotImplementedError

    def default_lr(self, features: int) -> float:
        """The peak learning rate of a trained head."""
        raise NotImplementedError

    def check(self, labels: Tensor) -> None:
        """Refuse labels that the head has no output for."""
        raise NotImplementedError

    def fit(self, labels: Tensor, shared: bool) -> None:
        """Take what :meth:`targets` needs from this process's training labels."""

    def targets(self, labels: Tensor) -> Tensor:
        """See the class."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A batch's mean."""
        raise NotImplementedError

    def measure(self, stage: str, outputs: Tensor, targets: Tensor) -> None:
        """Add a batch to the metrics other than the loss."""
        raise NotImplementedError

    def forward(self, outputs: Tensor) -> Tensor:
        """What the model returns."""
        return outputs

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        """What ``predict_step`` returns."""
        raise NotImplementedError


class Classification(Task):
    """Labels are ``(B,)`` classes."""

    name, heads, headline = "classification", ("logistic", "hinge", "lda", "subspace"), "accuracy"

    def __init__(
        self, num_classes: int, head: str, shrinkage: float | str, softness: float | str
    ) -> None:
        if num_classes < 2:
            raise ValueError(f"At least two distinct classes are needed, not {num_classes}.")
        super().__init__(num_classes, head)
        if softness != "auto" and head != "subspace":
            raise ValueError(f'softness is for head="subspace", not for {head!r}.')
        if shrinkage != "auto" and head == "subspace":
            raise ValueError('shrinkage is for head="lda". The subspace head has softness.')
        self.shrinkage, self.softness = shrinkage, softness

    def _metrics(self) -> dict[str, Metric]:
        accuracy = MulticlassAccuracy(self.outputs, average="micro", validate_args=False)
        return {"loss": MeanMetric(), "accuracy": accuracy}

    def closed_head(self, features: int) -> Head:
        if self.head == "subspace":
            return NearestSubspace(features, self.outputs, self.softness)
        return LDA(features, self.outputs, self.shrinkage)

    def default_lr(self, features: int) -> float:
        return 30 / max(features, 100)

    def check(self, labels: Tensor) -> None:
        check_classes(labels, self.outputs)

    def targets(self, labels: Tensor) -> Tensor:
        return labels.long()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.head == "hinge":
            return nn.functional.multi_margin_loss(outputs, targets)
        return nn.functional.cross_entropy(outputs, targets)

    def measure(self, stage: str, outputs: Tensor, targets: Tensor) -> None:
        self.metrics[f"{stage}_accuracy"].update(outputs, targets)

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        found = {"scores": outputs, "predictions": outputs.argmax(1)}
        return found if self.head == "hinge" else found | {"probabilities": outputs.softmax(1)}


class _TargetScale(Standardize):
    _floor = 0.0  # targets may have units of their own


class _R2(R2Score):
    def compute(self) -> Tensor:
        """One sample has no variance to explain."""
        return super().compute() if self.total > 1 else self.total * torch.nan


class Regression(Task):
    """Labels are ``(B, targets)`` numbers, or ``(B,)``. The head learns them standardised."""

    name, heads, headline = "regression", ("linear", "ridge"), "r2"

    def __init__(self, num_targets: int, head: str, alpha: float | str) -> None:
        check_counts(num_targets=num_targets)
        super().__init__(num_targets, head)
        self.alpha, self.scale = alpha, _TargetScale(num_targets)

    def _metrics(self) -> dict[str, Metric]:
        errors = {"rmse": MeanSquaredError(squared=False), "mae": MeanAbsoluteError()}
        return {"loss": MeanMetric(), "r2": _R2(), **errors}

    def closed_head(self, features: int) -> Head:
        return Ridge(features, self.outputs, self.alpha)

    def default_lr(self, features: int) -> float:
        return 3 / max(features, 100)

    def check(self, labels: Tensor) -> None:
        check_targets(labels, self.outputs)

    def fit(self, labels: Tensor, shared: bool) -> None:
        table, device = labels.reshape(-1, self.outputs), self.scale.mean.device
        self.scale.fit_rows(Rows(lambda at: (table[at], table[at]), table, table, device, shared))

    def targets(self, labels: Tensor) -> Tensor:
        return self.scale(labels.reshape(-1, self.outputs).to(self.scale.mean.device))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.mse_loss(outputs, targets.to(outputs.dtype))

    def measure(self, stage: str, outputs: Tensor, targets: Tensor) -> None:
        outputs, targets, unit = outputs.float(), targets.float(), self.scale.deviation.float()
        unit = unit.to(outputs.device)
        self.metrics[f"{stage}_r2"].update(outputs, targets)
        for name in ("rmse", "mae"):
            self.metrics[f"{stage}_{name}"].update(outputs * unit, targets * unit)

    @on_host
    def forward(self, outputs: Tensor) -> Tensor:
        return outputs * self.scale.deviation + self.scale.mean

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"predictions": self(outputs)}
