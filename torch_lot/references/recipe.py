"""A reference described by plain values, as configs, checkpoints and grid searches need."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..functional import lot_embedding
from ..measures import Measures
from ..measures.validation import check_counts
from ..solvers.standardising.tensors import standardise
from .fitted import barycenter, kmeans
from .fixed import gaussian, grid
from .templates import template

KINDS = ("gaussian", "grid", "kmeans", "barycenter", "template", "sliced")
FITTED = ("kmeans", "barycenter", "template")
DEFAULT_SIZE = 70


@dataclass(frozen=True)
class Recipe:
    """How to make a reference.

    Args:
        kind: The function that makes it, one of ``KINDS``. ``"sliced"`` stands for none.
        size: Its number of points. A grid takes the nearest whole side.
        per_class: If positive, this many barycenters for each class instead of one for all.
        seed: For the kinds that are fitted.
        pixels: The images' grid, which a template has for its own.
        placed: Whether a Gaussian or a grid must have the data's centre and size.
    """

    kind: str
    size: int
    per_class: int = 0
    seed: int = 0
    pixels: tuple[int, ...] | None = None
    placed: bool = False

    def __post_init__(self) -> None:
        check_counts(size=self.size)
        if self.kind not in KINDS:
            raise ValueError(f"reference must be one of {KINDS}, not {self.kind!r}.")
        if (self.kind == "template") != (self.pixels is not None):
            raise ValueError(
                'reference="template" needs images, and a model needs their grid=[H, W] for it. No '
                "other reference takes a grid."
            )
        if self.pixels is not None and self.size != DEFAULT_SIZE:
            raise ValueError("A template has a point for each pixel: resize the images instead.")
        if self.kind == "sliced" and self.size != DEFAULT_SIZE:
            raise ValueError('reference="sliced" has no size: set slices and quantiles.')
        if self.per_class < 0 or (self.per_class and self.kind != "barycenter"):
            raise ValueError('per_class must be 0, or positive with reference="barycenter".')

    @property
    def needs_data(self) -> bool:
        """Whether :meth:`fit` has anything to do."""
        return self.kind in FITTED or (self.placed and self.kind != "sliced")

    def blank(self, dim: int, classes: int) -> Measures | None:
        """The reference itself if it needs no data, or else a stand-in of its shape."""
        if self.kind == "sliced":
            return None
        if self.pixels is not None:
            return grid(self.pixels)
        if self.kind == "grid":
            return grid([round(self.size ** (1 / dim))] * dim)
        return gaussian(self.size, dim)[[0] * max(self.per_class * classes, 1)]

    def fit(self, data: Measures, labels: Tensor | None, classes: int = 0) -> Measures:
        """Make one that needs data, from the rows that are not empty. Labels go by sample.

        If there are to be ``classes`` of them, one without samples gets the whole data's.
        """
        present = (data.mass != 0).cpu()
        if self.pixels is not None:
            return template(data[present], self.pixels, seed=self.seed)
        if self.kind == "kmeans":
            return kmeans(data[present], self.size, seed=self.seed)
        if self.kind not in FITTED:
            return self._placed(kmeans(data[present], DEFAULT_SIZE, seed=self.seed))
        if not self.per_class:
            return barycenter(data[present], self.size, seed=self.seed)
        if labels is None:
            raise ValueError("per_class needs the labels.")
        labels = labels.cpu().repeat_interleave(len(data) // len(labels))[present]
        data = data[present]
        groups = [data[labels == label] for label in range(classes) or labels.unique()]
        groups = [group if len(group) else data for group in groups]
        return Measures(torch.cat([self._styles(group).points for group in groups]))

    def _placed(self, summary: Measures) -> Measures:
        """The fixed reference, with another's centre and mean distance from it."""
        blank = self.blank(summary.dim, 1)
        assert blank is not None
        own, other = (
            standardise(x.points, x.weights, torch.float64) for x in (blank, summary.to("cpu"))
        )
        return Measures(other.restore(own.points.mT).to(summary.dtype))

    def _styles(self, data: Measures) -> Measures:
        """Split one class by k-means on its embeddings, and take each part's barycenter."""
        styles = None
        if self.per_class > 1:
            from sklearn.cluster import KMeans

            features = lot_embedding(data, gaussian(self.size, data.dim)).cpu().numpy()
            model = KMeans(min(self.per_class, len(data)), n_init=1, random_state=self.seed)
            styles = torch.from_numpy(model.fit_predict(features))
        found = barycenter(data, self.size, styles, seed=self.seed)
        return found[torch.arange(self.per_class) % len(found)]
