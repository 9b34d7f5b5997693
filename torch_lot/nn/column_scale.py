"""Put the coordinates of clouds on one scale, since one blur and one cost serve them all."""

from typing import Any, Self

import torch
from torch import Tensor

from ..measures import Measures, MeasuresLike, as_measures
from ..measures.hosting import on_host
from ..measures.numerics import or_one
from ..measures.validation import check_measures
from ..references.fitted import draw
from .precise import Precise

DRAWN = 2**20  # values, in all, that the scales are taken from
NORMAL_RANGE = 3.29  # from the 5th to the 95th percentile of a Gaussian, in deviations


class ColumnScale(Precise):
    """Centre each coordinate at its median, and divide it by the range of its central 90%.

    A Gaussian gets the deviation 1, and a few wild values change nothing. Every sample counts
    equally. Until it is fitted it passes its input on, and has no state.

    Attributes:
        centre, scale: ``(d,)``, in float64.
    """

    centre: Tensor | None
    scale: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", None)
        self.register_buffer("scale", None)

    @torch.no_grad()
    @on_host
    def fit(self, data: MeasuresLike) -> Self:
        """Fit to the training data."""
        measures = as_measures(data)
        check_measures(measures.storage, allow_empty=True)
        measures = measures[(measures.mass > 0).cpu()]
        count = max(DRAWN // measures.dim, 2**12) // max(len(measures), 1) + 1
        points = draw(measures, count, torch.Generator().manual_seed(0)).flatten(0, 1)
        low, centre, high = (
            points.kthvalue(int(share * len(points)) + 1, 0).values for share in (0.05, 0.5, 0.95)
        )
        rare = (points - centre).square().mean(0).sqrt()  # for a column that is mostly one value
        scale = ((high - low) / NORMAL_RANGE).where(high > low, rare)
        with torch.inference_mode(False):
            self.centre, self.scale = centre.clone(), or_one(scale).clone()
        return self

    @on_host
    def forward(self, data: Any, dtype: torch.dtype = torch.float32) -> Any:
        """Scaled measures. With their offsets gone, float32 holds them."""
        centre, scale = self.centre, self.scale
        if centre is None or scale is None:
            return data
        measures = as_measures(data)
        if measures.dim != len(centre):
            raise ValueError(f"{measures} do not have the {len(centre)} columns that were fitted.")
        return measures.moved(lambda points: (points - centre).div_(scale).to(dtype))

    @on_host
    def inverse(self, measures: Measures) -> Measures:
        """Back in the data's units."""
        centre, scale = self.centre, self.scale
        if centre is None or scale is None:
            return measures
        return measures.moved(lambda points: points * scale + centre)

    def _keeps(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        return True

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in ("centre", "scale"):
            saved = state.get(prefix + name)
            setattr(self, name, None if saved is None else torch.empty_like(saved))
        super()._load_from_state_dict(state, prefix, *rest)
