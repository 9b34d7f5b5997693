"""Signed time series from the UCR archive: signed embeddings against nearest neighbours."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from experiments import pytranskit_peers
from experiments.benchmarks.measure import duration, timed
from experiments.common import arguments, table
from torch_lot import LDA, NearestSubspace, SlicedEmbedding

# Nearest neighbour under dynamic time warping, from the archive's own table.
WARPED = {
    "GunPoint": 90.7,
    "ArrowHead": 70.3,
    "ItalyPowerDemand": 95.0,
    "OSULeaf": 59.1,
    "Coffee": 100.0,
    "Trace": 100.0,
}


def embedded(x: Tensor, labels: Tensor, unseen: Tensor, head: type, slope: bool = False) -> Tensor:
    """Predictions from the signed CDT. With ``slope``, the differences are a second channel."""
    if slope:
        x, unseen = (torch.cat([each[..., 1:], each.diff()], 1) for each in (x, unseen))
    layer = SlicedEmbedding(1, channels=x.shape[1], signed=True)
    return (
        head(layer.out_features, int(labels.max()) + 1)
        .fit(layer(x), labels)(layer(unseen))
        .argmax(1)
    )


def neighbour(x: Tensor, labels: Tensor, unseen: Tensor) -> Tensor:
    """The label of the nearest signal."""
    return labels[torch.cdist(unseen[:, 0], x[:, 0]).argmin(1)]


METHODS = {
    "Subspace": lambda *data: embedded(*data, NearestSubspace),
    "LDA": lambda *data: embedded(*data, LDA),
    "LDA, with slopes": lambda *data: embedded(*data, LDA, slope=True),
    **({"PyTransKit": pytranskit_peers.signed_cdt} if pytranskit_peers.INSTALLED else {}),
    "Neighbour": neighbour,
}


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> Tensor:
    """Print the test accuracies, and return them as (data set, method)."""
    given = arguments(__doc__, argv, data=list(WARPED))
    accuracy, seconds = torch.zeros(2, len(given.data), len(METHODS))
    with np.load(given.root / "ucr.npz") as file:
        for row, name in enumerate(given.data):
            x, unseen = (
                torch.tensor(file[f"{name}_x_{part}"]).float() for part in ("train", "test")
            )
            x, unseen = x.view(len(x), 1, -1), unseen.view(len(unseen), 1, -1)
            every = np.concatenate([file[f"{name}_y_train"], file[f"{name}_y_test"]])
            labels, answers = torch.tensor(np.unique(every, return_inverse=True)[1]).tensor_split(
                [len(x)]
            )
            for column, method in enumerate(METHODS.values()):
                seconds[row, column], found = timed(partial(method, x, labels, unseen), 0.3)
                accuracy[row, column] = 100 * (found == answers).float().mean()
    rows = [
        [name, *row, WARPED.get(name, "")]
        for name, row in zip(given.data, accuracy.tolist(), strict=True)
    ]
    times = ["Time, all sets", *map(duration, seconds.sum(0).tolist()), ""]
    table(["Accuracy, %", *METHODS, "Neighbour, DTW"], [*rows, times])
    return accuracy


if __name__ == "__main__":
    main()
