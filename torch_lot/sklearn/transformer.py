"""The transformer."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted, check_random_state
from torch import Tensor

from ..datasets.columns import Columns, as_pandas, is_table
from ..embedding.inputs import split_signed_parts
from ..measures import Measures, as_measures
from ..nn import LOTEmbedding
from ..nn.assembly import Preparation, layer_for
from ..nn.column_scale import ColumnScale
from ..references.recipe import Recipe
from ..solvers.settings import NAMES, Settings
from . import arrays
from .reading import Reading, is_list

FITTED_ROWS = 2048  # of a matrix of counts, that a reference is fitted to
PIXELS = 2**18  # that are aligned at a time


class LOTTransformer(Reading, TransformerMixin, BaseEstimator):
    """Embed images, clouds, tables or counts, in a ``Pipeline`` or a ``GridSearchCV``.

    ``X`` is one of:

    - a list (or object array) of ``(n_i, d)`` clouds, of pandas or polars tables, or of
      ``(points, weights)`` pairs; or ``Measures``;
    - one long table, with ``sample_column``;
    - counts ``(B, N)``, dense or sparse, with ``support``;
    - square images ``(B, H, H)``, or any images ``(B, C, H, W)`` or volumes ``(B, C, D, H, W)``;
    - flattened or oblong images, or signals ``(B, L)`` or ``(B, C, L)``, with ``image_shape``.

    A table's columns are matched by name. An unknown or missing one is an error.

    Args:
        reference: ``"gaussian"``, ``"grid"``, ``"kmeans"``, ``"barycenter"`` or ``"template"``;
            ``(m, d)`` points, which are not scaled; or a table, which is. ``"auto"`` is a
            barycenter for tables and counts, and otherwise a Gaussian. ``"sliced"`` is a
            :class:`~torch_lot.SlicedEmbedding` instead.
        size: The number of points in a named reference.
        per_class: If positive, fit this many barycenters for each class of ``y``.
        image_shape: The grid of one image, such as ``(28, 28)``, or ``(L,)`` for signals.
        remove_background: Whether images get :class:`~torch_lot.transforms.RemoveBackground`.
        columns: The columns of a table that are a point's coordinates. By default all are.
        sample_column: The column of a long table that names each row's sample. Embeddings, and
            ``y``, go in the order in which the samples first appear.
        weight_column: The column of the points' weights.
        scale_columns: Whether to put the coordinates on one scale, as the training data has them.
            By default those of tables are, unless they are aligned by a rotation.
        support: ``(N, d)``, the point that each column of counts stands for.
        blur, backend, tol, max_iter, on_empty, log_mass, signed: As in
            :class:`~torch_lot.LOTEmbedding`.
        random_state: The seed of a fitted reference.
        edges: Whether to embed the :class:`~torch_lot.Edges` of images, not their pixels.
        align, reflections: A kind of :class:`~torch_lot.Align`, or a list of them, and its option.
        slices, quantiles: For ``"sliced"``, as in :class:`~torch_lot.SlicedEmbedding`.
        reach, keep_mass: With a ``reach``, the layer is an :class:`~torch_lot.UnbalancedEmbedding`.
            ``"auto"`` is then k-means, and a Gaussian or a grid gets the data's centre and size.

    Attributes:
        layer_: The fitted embedding.
        scale_: Its ``centre`` and ``scale`` are the columns', or None.
        feature_names_in_: The columns of the tables that were fitted.

    Example:
        >>> LOTTransformer(size=16).fit_transform(np.ones((5, 8, 8))).shape
        (5, 32)
    """

    def __init__(
        self,
        reference: Any = "auto",
        size: int = 70,
        *,
        per_class: int = 0,
        image_shape: tuple[int, ...] | None = None,
        remove_background: bool = False,
        columns: Sequence[str] | None = None,
        sample_column: str | None = None,
        weight_column: str | None = None,
        scale_columns: bool | None = None,
        support: Any = None,
        blur: float | None = None,
        backend: str = Settings.backend,
        tol: float = Settings.tol,
        max_iter: int = Settings.max_iter,
        on_empty: str = Settings.on_empty,
        log_mass: bool = False,
        random_state: int | np.random.RandomState | None = 0,
        signed: bool = False,
        edges: bool = False,
        align: str | list[str] | None = None,
        reflections: bool = False,
        slices: int | None = None,
        quantiles: int | None = None,
        reach: float | None = None,
        keep_mass: bool = False,
    ) -> None:
        self.reference, self.size, self.per_class = reference, size, per_class
        self.image_shape, self.remove_background = image_shape, remove_background
        self.columns, self.sample_column, self.weight_column = columns, sample_column, weight_column
        self.scale_columns, self.support, self.random_state = scale_columns, support, random_state
        self.blur, self.backend, self.tol, self.max_iter = blur, backend, tol, max_iter
        self.on_empty, self.log_mass = on_empty, log_mass
        self.signed, self.edges, self.align, self.reflections = signed, edges, align, reflections
        self.slices, self.quantiles, self.reach, self.keep_mass = (
            slices,
            quantiles,
            reach,
            keep_mass,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "support" not in state:  # format 1 took tables as plain arrays
            fitted: dict[str, Any] = {
                "scale_": ColumnScale(),
                "_columns": None,
                "_form": "clouds",
                "_shapes": None,
            }
            fitted["preparation_"] = Preparation()
            state = vars(LOTTransformer(scale_columns=False)) | state
            state |= fitted if "layer_" in state else {}
        super().__setstate__(state)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "layer_")

    def fit(self, X: Any, y: Any = None) -> Self:
        """Take the columns and their scales from ``X``, and make the reference."""
        for name in ("layer_", "feature_names_in_", "n_features_in_"):
            self.__dict__.pop(name, None)
        self._learn_columns(X)
        self._form, x, samples = self._read(X)
        _check_order(y, samples)
        if self._form in ("tables", "long") and self._columns is not None:
            self._columns.check(lambda row: (x.storage.row(row)[0].numpy(), None), len(x))
        labels = np.unique(y, return_inverse=True)[1] if self.per_class and y is not None else None
        seed = int(check_random_state(self.random_state).randint(2**31))
        self._shapes = None
        if self._form == "images":
            self._shapes = x.shape[1:], np.shape(next(iter(X))) if is_list(X) else np.shape(X)[1:]
        if self._form == "counts":
            rows = np.random.default_rng(seed).permutation(len(x))[:FITTED_ROWS]
            x, labels = x[rows], None if labels is None else labels[rows]
        channels = x.shape[1] if isinstance(x, Tensor) else 1
        measures, self.scale_ = _as_measures(x), ColumnScale()
        tabular = self._form in ("tables", "long")
        if self.edges and (self._form != "images" or self.signed or self.scale_columns):
            raise ValueError("edges are for images, without signed or scale_columns.")
        if self.signed and self.remove_background:
            raise ValueError("remove_background would lose the signs that signed keeps.")
        if self.signed and self._form not in ("images", "clouds", "measures"):
            raise ValueError("signed is for signals, images and clouds, not for counts or tables.")
        self.preparation_ = steps = Preparation(
            self.edges, self.align, self.reflections, dim=measures.dim, channels=channels
        )
        if tabular and not steps.needs_data if self.scale_columns is None else self.scale_columns:
            self.scale_.fit(measures)
        if steps.needs_data:
            steps.fit(steps.samples(self.scale_(measures)), seed)
        names = *NAMES, "log_mass", "signed", "slices", "quantiles", "reach", "keep_mass"
        self.layer_ = layer_for(
            self._reference(x, labels, seed, fitted=tabular or self._form == "counts"),
            steps.dim,
            channels=channels,
            **{name: value for name, value in self.get_params(deep=False).items() if name in names},
        )
        return self

    def transform(self, X: Any) -> Any:
        """The embeddings ``(B, features)``. A long table's are a frame, indexed by sample."""
        check_is_fitted(self)
        form, x, samples = self._read(X)
        parts = x.chunks() if form == "counts" else [x]
        if form == "images" and len(self.preparation_.steps):  # each pixel then has its own point
            parts = x.split(max(PIXELS // x.shape[1:].numel(), 1))
        features = torch.cat([self.layer_(self._prepared(each)) for each in parts]).numpy()
        if samples is None:
            return features
        index = pd.Index(samples, name=self.sample_column)
        return pd.DataFrame(features, index, self.get_feature_names_out())

    def inverse_transform(self, X: Any) -> Any:
        """What embeddings stand for, in the units and the form of the data that was fitted.

        Counts sum to 1, and so do images unless their masses were kept. Tables, long or not,
        come back as a list of pandas frames. Each is paired with its weights if the reference's
        are uneven, as a cloud is, or if there is a ``reach``.
        """
        check_is_fitted(self)
        if is_table(X) and all(isinstance(name, str) for name in X.columns):
            table = as_pandas(X)
            X = table.iloc[:, Columns(tuple(self.get_feature_names_out())).places(table, "X")]
        if len(self.preparation_.steps):
            raise ValueError("edges and align discard a sample's own form: use layer_.inverse.")
        if not isinstance(self.layer_, LOTEmbedding):
            if self._shapes is None or self.scale_.centre is not None:
                raise ValueError('reference="sliced" can give back only images and signals.')
            (_, *grid), shape = self._shapes
            return self.layer_.inverse(arrays.tensor(X), grid).reshape(-1, *shape).numpy()
        measures = self.scale_.inverse(self.layer_.inverse(arrays.tensor(X)))
        if self._form == "measures":
            return measures
        if self._form == "counts":
            return arrays.counts_of(measures, self.support)
        if self._shapes is not None:
            (_, *grid), shape = self._shapes
            return measures.to_images(grid).reshape(-1, *shape).numpy()
        clouds, weights = list(measures.points.numpy()), measures.weights.numpy()
        weights = weights * measures.mass.numpy()[:, None] if self.keep_mass else weights
        if self._columns is not None:
            clouds = [pd.DataFrame(each, columns=list(self._columns.names)) for each in clouds]
        even = self.reach is None and np.allclose(weights, weights.mean())
        return clouds if even else list(zip(clouds, weights, strict=True))

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        """``COLUMN_j`` for where a table's reference point ``j`` goes, or else numbered names.

        With a ``reach``, ``matched_j`` follows them: the mass that was matched to that point.
        """
        check_is_fitted(self)
        known = getattr(self, "feature_names_in_", None)
        if input_features is not None and known is not None and list(input_features) != list(known):
            raise ValueError("input_features is not equal to feature_names_in_")
        layer = self.layer_
        names = [f"lottransformer{k}" for k in range(layer.out_features)]
        named = self._form in ("tables", "long") and not self.preparation_.needs_data
        if named and self._columns is not None and isinstance(layer, LOTEmbedding):
            points = range(layer.reference_weights.numel())
            own = [*self._columns.names, *["matched"] * (layer.reach is not None)]
            names = [f"{name}_{j}" for j in points for name in own]
            names += ["log_mass"] * layer.log_mass
        return np.array(names, dtype=object)

    def _prepared(self, x: Any) -> Any:
        scaled = x if self.scale_.centre is None else self.scale_(_as_measures(x))
        return self.preparation_(scaled)

    def _reference(self, x: Any, labels: Any, seed: int, fitted: bool) -> Any:
        given, steps = self.reference, self.preparation_
        if isinstance(given, str):
            if given == "template":
                steps.check_template()
            auto = "barycenter" if fitted or self.per_class else "gaussian"
            auto = auto if self.reach is None or self.per_class else "kmeans"
            pixels = tuple(self._shapes[0][1:]) if given == "template" and self._shapes else None
            kind, placed = auto if given == "auto" else given, self.reach is not None
            recipe = Recipe(kind, self.size, self.per_class, seed, pixels, placed)
            if not recipe.needs_data:
                return recipe.blank(steps.dim, 1)
            if self._form == "images" and len(steps.steps):
                rows = np.random.default_rng(seed).permutation(len(x))[: 8 * FITTED_ROWS]
                x, labels = x[rows], None if labels is None else labels[rows]
            data = split_signed_parts(as_measures(self._prepared(x)), steps.channels, self.signed)
            return recipe.fit(data, None if labels is None else arrays.tensor(labels))
        if self.per_class:
            raise ValueError('per_class needs reference="barycenter", not a given reference.')
        if is_table(given) and self._columns is not None:
            coordinates = Columns(self._columns.names, chosen=True)
            return self.scale_(
                arrays.clouds([coordinates.cloud(as_pandas(given), "The reference")])
            )
        return given if isinstance(given, Measures) else arrays.tensor(given)


def _as_measures(x: Any) -> Measures:
    return Measures.from_images(x) if isinstance(x, Tensor) else as_measures(x)


def _check_order(y: Any, samples: list[Any] | None) -> None:
    """Later steps take ``y`` by position, so labels that are indexed by sample must line up."""
    if samples is None or not isinstance(y, pd.Series | pd.DataFrame):
        return
    if list(y.index) != samples and set(y.index) == set(samples) and y.index.name is not None:
        raise ValueError(
            "y has the samples in another order than X first has them. Sort X by sample, or use "
            "groupby(..., sort=False)."
        )
