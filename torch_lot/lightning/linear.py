"""Train a linear head on standardised features, whatever makes them."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric

from ..datasets.splits import Batch
from ..measures.hosting import sent
from ..measures.precision import full_precision
from ..nn import NearestSubspace, Standardize
from ..nn.closed_form import ClosedForm, at_least_float32
from ..nn.moments.rows import Rows, checked
from ..nn.moments.store import Store
from ..nn.precise import Precise
from . import format1, schedule
from .cache import Embedded, FeatureCache, unsealed
from .data import SplitDataModule
from .feed import Feed
from .sourced import SourcedDataModule
from .tasks import Task


class LinearModel(Precise, LightningModule):
    """An embedding, standardisation and a linear head. Subclasses document the arguments.

    In half precision its weights stay in float32, where Adam's steps are not rounded away.
    """

    prepared: Tensor
    _stays_on_host = False  # its layer does, but a trained head and an encoder do not

    def __init__(
        self,
        embedding: nn.Module,
        features: int,
        task: Task,
        lr: float | None,
        weight_decay: float,
        dropout: float,
    ) -> None:
        super().__init__()
        self.embedding, self.standardize, self.task = embedding, Standardize(features), task
        self.head = task.closed_head(features) if task.closed else nn.Linear(features, task.outputs)
        self.head.to(at_least_float32(self.head.weight.dtype))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.lr = 0.0 if task.closed else task.default_lr(features) if lr is None else lr
        self.weight_decay, self.dropout = weight_decay, dropout
        self.register_buffer("prepared", torch.tensor(False))
        self.train_loss = MeanMetric()
        self.trained_on: dict[str, Any] = {}  # the state of its data module

    @property
    def classes(self) -> list[str]:
        """The names of the classes, in the order of the scores, if the training data had any."""
        return self.trained_on.get("classes", [])

    def embed(self, x: Any) -> Tensor:
        """The features ``(B, features)`` of a batch, before standardisation."""
        return x.tensor if isinstance(x, Embedded) else self._features(x)

    def forward(self, x: Any) -> Tensor:
        """Class scores ``(B, num_classes)``, or predicted numbers ``(B, num_targets)``."""
        return self._output(self.task(self._outputs(self.embed(x))))

    def _features(self, x: Any) -> Tensor:
        return self.embedding(x)

    def _outputs(self, features: Tensor, dropout: float = 0.0) -> Tensor:
        standard = self.standardize(features).to(self.head.weight.dtype)  # once offsets are gone
        standard = standard.to(self.prepared.device)
        with full_precision(standard.device):
            return self.head(nn.functional.dropout(standard, dropout))

    def _features_change(self) -> bool:
        """Whether a sample may have other features in the next epoch."""
        return any(each.requires_grad for each in self.embedding.parameters())

    def _features_need_data(self) -> bool:
        """Whether :meth:`_fit_features` has anything to do."""
        return False

    def _fit_features(self, feed: Feed) -> None:
        """Fit whatever the features take from the training data."""

    def _starts_afresh(self) -> bool:
        """A trained head goes on from where it is, with its reference. A closed form does not."""
        return not self.prepared or (self.task.closed and self.trainer.ckpt_path is None)

    def setup(self, stage: str) -> None:
        """Lightning's hook: tell the data module what this model was trained on, and needs."""
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, SourcedDataModule):
            data.expect(self.task.name)
            data.load_state_dict(
                {} if stage == "fit" and self._starts_afresh() else self.trained_on
            )
        if isinstance(data, SplitDataModule):
            data.seals_labels = self.trainer.precision in ("16-true", "bf16-true")
            feed = Feed(self)
            if stage == "fit" and feed.data and not (feed.has_hooks() or self._features_change()):
                data.cache = FeatureCache(sorted(data.fixed), data.cache_bytes)

    def on_fit_start(self) -> None:
        """Lightning's hook."""
        if (feed := Feed(self)).data is not None:
            self._prepare(feed)

    def on_train_start(self) -> None:
        """Lightning's hook: only now is any other loader sure to be open."""
        if (feed := Feed(self)).data is None:
            self._prepare(feed)
            feed.rewind()

    @torch.no_grad()
    def _prepare(self, feed: Feed) -> None:
        """Fit all that has a closed form, unless going on, and fill the cache."""
        fresh, data = self._starts_afresh(), feed.data
        if fresh:
            self.prepared.fill_(False)
            self._fit_features(feed)
        stores = {} if data is None else data.cache.stores
        stores = {name: store for name, store in stores.items() if data and data.splits.get(name)}
        if fresh and "train" not in stores:
            stores["train"] = Store() if data is None else Store(data.cache_bytes)
        for name, store in stores.items():
            for x, labels in feed.share(name):
                self.task.check(labels := unsealed(labels))
                store.append(*checked(self.embed(x), labels, self.head.in_features))
        if fresh:
            self._fit_closed_forms(stores["train"])
        module = getattr(self.trainer, "datamodule", None)
        if isinstance(module, SourcedDataModule):
            self.trained_on = module.state_dict()
        elif fresh:
            self.trained_on = {}

    def _fit_closed_forms(self, store: Store) -> None:
        shared, width = self.trainer.world_size > 1, self.head.in_features
        self.standardize.fit_rows(Rows.of_store(store, width, self.device, shared))
        if isinstance(self.head, NearestSubspace):  # it relies on the embedding's distances
            self.standardize.deviation.fill_(1)
        self.task.fit(store.labels, shared)
        if isinstance(self.head, ClosedForm):
            targets, scale = self.task.targets(store.labels), self.standardize
            rows = Rows(
                lambda at: (store.read(at)[0], targets[at]),
                targets,
                self.head.weight,
                self.device,
                shared,
            )
            mean, deviation = scale.mean.to(rows.device), scale.deviation.to(rows.device)
            self.head.fit_rows(rows.then(lambda x, _: x.sub_(mean).div_(deviation)))
        self.prepared.fill_(True)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": [self.head.weight], "weight_decay": self.weight_decay},
            {"params": [self.head.bias, *self.embedding.parameters()]},
        ]

    def configure_optimizers(self) -> Any:
        """AdamW, with decay on the head's weights alone. A closed form has learning rate zero."""
        # The fused form is one call a step. In mixed precision Lightning cannot clip for it.
        fused = self.device.type == "cpu" and not self.trainer.gradient_clip_val
        optimiser = torch.optim.AdamW(
            self._parameter_groups(), self.lr, weight_decay=0.0, fused=fused or None
        )
        steps = schedule.scheduler(optimiser, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": steps, "interval": "step"}}

    def training_step(self, batch: Batch, index: int) -> Tensor:
        """Lightning's hook."""
        targets = sent(self.task.targets(unsealed(batch[1])), self.device)
        loss = self.task.loss(self._outputs(self.embed(batch[0]), self.dropout), targets)
        if not math.isfinite(loss.item()):
            raise FloatingPointError(
                f"The loss is {loss.item()} at step {self.global_step}. Check the data for values "
                "that are not finite, or lower the learning rate."
            )
        self.train_loss.update(loss.detach(), len(targets))
        return loss

    def on_train_epoch_end(self) -> None:
        """A closed form has nothing to learn, so one epoch is enough to validate it and save it."""
        if self.train_loss.update_called:
            self.log("train_loss", self.train_loss.compute(), sync_dist=True)
            self.train_loss.reset()
        self.trainer.should_stop |= self.task.closed

    def _evaluate(self, stage: str, batch: Batch) -> None:
        self.task.check(labels := unsealed(batch[1]))
        outputs, targets = (
            self._outputs(self.embed(batch[0])),
            sent(self.task.targets(labels), self.device),
        )
        metrics = self.task.metrics
        metrics[f"{stage}_loss"].update(self.task.loss(outputs, targets), len(labels))
        self.task.measure(stage, outputs, targets)
        for name, metric in metrics.items():
            if name.startswith(stage):
                shown = name == f"{stage}_{self.task.headline}"
                self.log(name, metric, prog_bar=shown, batch_size=len(labels))

    def validation_step(self, batch: Batch, index: int) -> None:
        """Lightning's hook."""
        self._evaluate("val", batch)

    def test_step(self, batch: Batch, index: int) -> None:
        """Lightning's hook."""
        self._evaluate("test", batch)

    def predict_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        """A batch's ``"embeddings"`` and ``"predictions"``, and a classifier's ``"scores"``."""
        features = self.embed(batch[0] if isinstance(batch, tuple | list) else batch)
        found = self.task.predictions(self._outputs(features)) if self.prepared else {}
        return {"embeddings": features} | found

    def _require_fit(self) -> None:
        if not self.prepared:
            raise ValueError("This model is not fitted: fit it, or load a checkpoint.")

    def on_validation_start(self) -> None:
        """Lightning's hook."""
        if not self.trainer.sanity_checking:
            self._require_fit()

    def on_test_start(self) -> None:
        """Lightning's hook."""
        self._require_fit()

    def on_predict_start(self) -> None:
        """Lightning's hook: only a writer of embeddings has a use for an unfitted head."""
        callbacks = getattr(self.trainer, "callbacks", ())
        wanted = {each.what for each in callbacks if hasattr(each, "what")}
        if wanted != {"embeddings"} or self._features_need_data():
            self._require_fit()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning's hook."""
        checkpoint["trained_on"] = self.trained_on

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning's hook."""
        format1.upgrade(checkpoint)
        schedule.resume(checkpoint, self.weight_decay)
        self.trained_on = checkpoint["trained_on"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "trained_on" in state:
            super().__setstate__(state)
            return
        # A pickle of format 1 has the arguments, and all that was fitted.
        type(self).__init__(self, **state["_hparams"])
        for name in ("embedding", "standardize", "head"):
            setattr(self, name, state["_modules"][name])
        self.prepared = state["_buffers"]["prepared"]
        self.train(state["training"])
