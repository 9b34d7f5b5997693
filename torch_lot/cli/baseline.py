"""The same head without transport: on raw pixels, or on a summary of each cloud."""

import copy

import torch
from torch import Tensor, nn

from ..lightning.linear import LinearModel
from ..lightning.lot import LOTModel
from ..measures import Measures
from ..measures.numerics import or_one


class Summary(nn.Module):
    """Each column's mean and deviation, after the scales of ``columns``."""

    def __init__(self, columns: nn.Module) -> None:
        super().__init__()
        self.columns = columns

    def forward(self, measures: Measures) -> Tensor:
        """``(B, 2 d)``."""
        storage = Measures.cat([self.columns(measures)]).storage
        points, weights = storage.points.double(), storage.weights.double()
        shares = weights / storage.per_point(or_one(storage.totals(weights)))

        def mean(values: Tensor) -> Tensor:
            return storage.totals(shares[:, None] * values)

        centre = mean(points)
        spread = mean((points - storage.per_point(centre)).square()).sqrt()
        return torch.cat([centre, spread], 1).float()


def baseline(model: LOTModel, example: Tensor | Measures) -> tuple[str, LinearModel]:
    """A name, and a new model like this fitted one, for inputs like ``example``."""
    name, features = "raw pixels", nn.Sequential(nn.Flatten())
    if isinstance(example, Measures):
        name, features = "means and deviations", nn.Sequential(Summary(model.column_scale))
    given, width = model.hparams, features(example.to(model.device)).shape[1]
    task = copy.deepcopy(model.task)
    return name, LinearModel(features, width, task, given["lr"], model.weight_decay, model.dropout)
