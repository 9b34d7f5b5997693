"""What the classifier and the regressor share: the way from a batch to its LOT features."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..embedding.inputs import split_signed_parts
from ..measures import Measures, as_measures, as_reference
from ..measures.lattice import MOST_CELLS
from ..measures.validation import has_values
from ..nn import LOTEmbedding
from ..nn.assembly import Layer, Preparation, layer_for
from ..nn.column_scale import ColumnScale
from ..references.fitted import POINTS_PER_CELL
from ..references.recipe import DEFAULT_SIZE, Recipe
from .encoding import encode
from .feed import Feed
from .images import ImageDataModule
from .linear import LinearModel
from .sampling import bounded_sample
from .tables import TableDataModule
from .tasks import Classification, Task


class LOTModel(LinearModel):
    """Column scales, an encoder or edges, alignment, and the layer. See the subclasses."""

    embedding: Layer

    def __init__(
        self,
        task: Task,
        reference: str | Measures | Tensor,
        encoder: nn.Module | None,
        *,
        size: int,
        per_class: int,
        dim: int,
        scale_columns: bool | None,
        grid: Sequence[int] | None,
        encoder_lr: float,
        lr: float | None,
        weight_decay: float,
        dropout: float,
        edges: bool,
        align: str | Sequence[str] | None,
        reflections: bool,
        **options: Any,
    ) -> None:
        pixels = None if grid is None else tuple(grid)
        recipe = (
            Recipe(reference, size, per_class, pixels=pixels, placed=options["reach"] is not None)
            if isinstance(reference, str)
            else None
        )
        if recipe is None and (per_class or grid):
            raise ValueError("per_class and grid are for a fitted reference, not a given one.")
        if edges and (encoder is not None or options["signed"]):
            raise ValueError(
                "edges take images as they are, of any sign: use no encoder or signed."
            )
        start = None if isinstance(reference, str) else as_reference(reference)
        dim = dim if start is None else start.dim // (1 + edges)
        steps = Preparation(edges, align, reflections, dim=dim, channels=options["channels"])
        if pixels:
            steps.check_template()
        start = start if recipe is None else recipe.blank(steps.dim, task.outputs)
        layer = layer_for(start, steps.dim, **options)
        super().__init__(layer, layer.out_features, task, lr, weight_decay, dropout)
        self.recipe, self.encoder, self.encoder_lr = recipe, encoder, encoder_lr
        self.preparation = steps
        self.column_scale, self.scale_columns = ColumnScale(), scale_columns
        if task.closed and (self._trains_encoder() or super()._features_change()):
            raise ValueError(
                f"head={task.head!r} is fitted in closed form, so it cannot learn a layer or an "
                "encoder."
            )

    @staticmethod
    def _unsaved(reference: object) -> list[str]:
        """The arguments that are no plain values."""
        return ["encoder"] if isinstance(reference, str) else ["encoder", "reference"]

    @property
    def columns(self) -> list[str]:
        """The names of the coordinates, in order, if it was trained on tables."""
        return self.trained_on.get("columns", [])

    def inverse(self, features: Tensor) -> Measures:
        """The measures that features stand for.

        They are in the data's units, unless an encoder, edges or an alignment has moved them.
        """
        if not isinstance(self.embedding, LOTEmbedding):
            raise ValueError("Sliced features give images: use embedding.inverse(features, grid).")
        measures = self.embedding.inverse(features)
        return self.column_scale.inverse(measures) if self.keeps_units else measures

    @property
    def keeps_units(self) -> bool:
        """Whether :meth:`inverse` gives measures in the data's units."""
        unmoved = self.encoder is None and not len(self.preparation.steps)
        return unmoved and isinstance(self.embedding, LOTEmbedding)

    def _encoded(self, x: Any) -> Any:
        x = self.column_scale(x, self.head.weight.dtype)
        if self.encoder is not None:
            x = encode(self.encoder, x, self.embedding.channels, self._half)
        return x

    def _prepared(self, x: Any) -> Any:
        x, wanted = self.preparation(self._encoded(x)), self.embedding.dim
        if (self.encoder is not None or isinstance(x, Measures)) and as_measures(x).dim != wanted:
            what = "The data is" if self.encoder is None else "The encoder's points are"
            share = 1 + self.hparams["edges"]
            raise ValueError(f"{what} {as_measures(x).dim // share}-D, but dim={wanted // share}.")
        return x

    def _features(self, x: Any) -> Tensor:
        return self.embedding(self._prepared(x))

    def setup(self, stage: str) -> None:
        """Lightning's hook."""
        data = getattr(self.trainer, "datamodule", None)
        if self.embedding.signed and isinstance(data, ImageDataModule):
            data.keep_signs()
        super().setup(stage)

    def _trains_encoder(self) -> bool:
        return self.encoder is not None and any(p.requires_grad for p in self.encoder.parameters())

    def _features_change(self) -> bool:
        random = self.encoder is not None and self.encoder.training
        return random or self._trains_encoder() or super()._features_change()

    def _parameter_groups(self) -> list[dict[str, Any]]:
        groups = super()._parameter_groups()
        if self.encoder is not None and (parameters := list(self.encoder.parameters())):
            groups.append({"params": parameters, "lr": self.encoder_lr})
        return groups

    def _fit_features(self, feed: Feed) -> None:
        """Rank 0 fits the scales and the references, and sends them to the others."""
        if self.trainer.is_global_zero:
            self._fit_columns(feed)
            self._fit_rotations(feed)
            self._fit_reference(feed)
        for module in (self.column_scale, self.preparation, self.embedding):
            state = {name: tensor.cpu() for name, tensor in module.state_dict().items()}
            module.load_state_dict(self.trainer.strategy.broadcast(state))
            module.to(self.device)

    def _features_need_data(self) -> bool:
        fitted = self.recipe is not None and self.recipe.needs_data
        return fitted or self._scales_columns() or self.preparation.needs_data

    def _scales_columns(self) -> bool:
        tables = isinstance(getattr(self.trainer, "datamodule", None), TableDataModule)
        by_default = tables and not self.preparation.needs_data  # scales would bend a rotation
        return by_default if self.scale_columns is None else self.scale_columns

    def _fit_columns(self, feed: Feed) -> None:
        self.column_scale.load_state_dict({})
        if self._scales_columns():
            self.column_scale.fit(self._sample(feed, lambda x: x, by_class=False)[0])

    def _fit_rotations(self, feed: Feed) -> None:
        steps = self.preparation
        if steps.needs_data:
            steps.fit(self._sample(feed, lambda x: steps.samples(self._encoded(x)), False)[0])

    def _fit_reference(self, feed: Feed) -> None:
        layer = self.embedding
        if self.recipe is None or not self.recipe.needs_data or not isinstance(layer, LOTEmbedding):
            return

        def inputs(x: Any) -> Measures:
            return split_signed_parts(as_measures(self._prepared(x)), layer.channels, layer.signed)

        data, labels = self._sample(feed, inputs, by_class=self.recipe.per_class > 0)
        if data.dim != layer.dim:
            raise ValueError(f"The data is {data.dim}-D, but dim={layer.dim}.")
        layer.set_reference(self.recipe.fit(data, labels, self.task.outputs))

    def _sample(self, feed: Feed, inputs: Any, by_class: bool) -> tuple[Measures, Tensor]:
        """Another's loader may be sorted by class, so each class then has a share of its own."""
        by_class = by_class or (feed.data is None and isinstance(self.task, Classification))
        layer = self.embedding
        size = layer.reference_points.shape[1] if isinstance(layer, LOTEmbedding) else DEFAULT_SIZE
        longest = POINTS_PER_CELL * size
        if self.recipe is not None and self.recipe.pixels is not None:  # images stay whole
            longest = MOST_CELLS
        group, groups = partial(self._groups, by_class), self.task.outputs if by_class else 1
        return bounded_sample(feed.shuffled(), inputs, group, groups, longest)

    def _groups(self, by_class: bool, labels: Tensor) -> Tensor:
        self.task.check(labels)
        return labels.long() if by_class else torch.zeros(len(labels), dtype=torch.int64)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning's hook: store the layer's settings as they are now."""
        super().on_save_checkpoint(checkpoint)
        layer = self.embedding
        now: dict[str, Any] = {"on_empty": layer.on_empty}
        if isinstance(layer, LOTEmbedding):
            now = asdict(layer.settings) | ({"blur": None} if layer.given_blur is None else {})
            now |= {"reach": layer.reach, "keep_mass": layer.keep_mass}
            if self.recipe is None:  # its weights are in the state
                now["reference"] = layer.reference_points.detach()
        checkpoint["hyper_parameters"] = {**checkpoint["hyper_parameters"], **now}
        checkpoint["task"] = self.task.name
        checkpoint["encoder"] = self.encoder is not None

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning's hook: refuse what would change the features that the head was trained on."""
        super().on_load_checkpoint(checkpoint)
        if checkpoint.get("encoder", False) != (self.encoder is not None):
            raise ValueError(
                "This checkpoint has no encoder."
                if self.encoder is not None
                else "This checkpoint holds an encoder's weights, but not its code: give the same "
                "encoder again."
            )
        if (task := checkpoint.get("task", "classification")) != self.task.name:
            raise ValueError(f"This checkpoint is of a model for {task}, not {self.task.name}.")
        if isinstance(self.embedding, LOTEmbedding):
            self._check_blur(checkpoint, self.embedding.given_blur)
            self._check_reach(checkpoint["state_dict"], self.embedding)

    @staticmethod
    def _check_reach(state: dict[str, Any], layer: LOTEmbedding) -> None:
        saved = state.get("embedding._extra_state")
        reach, keep_mass = (None, False) if saved is None else saved.tolist()
        if (reach, keep_mass) != (layer.reach, layer.keep_mass):
            raise ValueError(
                f"This checkpoint has reach={reach} and keep_mass={bool(keep_mass)}, so others "
                "would change its features. Leave them out, or fit a new model."
            )

    @staticmethod
    def _check_blur(checkpoint: dict[str, Any], given: float | None) -> None:
        state = checkpoint["state_dict"]
        if "embedding.base_blur" not in state:  # format 1 has it among the arguments
            blur = checkpoint["hyper_parameters"]["blur"]
            if blur is None:
                raise ValueError("blur=None would hide this checkpoint's own blur: leave it out.")
            state["embedding.base_blur"] = torch.tensor(blur, dtype=torch.float64)
        base = state["embedding.base_blur"]
        if has_values(base) and given not in (None, saved := base.item()):
            raise ValueError(
                f"This checkpoint was started with blur={saved:g}, so blur={given:g} would change "
                "its features. Leave blur out, or fit a new model."
            )
