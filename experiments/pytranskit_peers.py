"""PyTransKit's transforms and classifiers, on every core: ``pip install pytranskit``."""

import contextlib
import io
import multiprocessing
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

INSTALLED = find_spec("pytranskit") is not None
ANGLES = np.arange(45) * 4.0  # degrees, as in its tutorials


@contextlib.contextmanager
def workers() -> Iterator[Any]:
    """A process for each of torch's threads."""
    with multiprocessing.get_context("spawn").Pool(torch.get_num_threads()) as pool:
        yield pool


def _radon(image: np.ndarray, back: bool) -> np.ndarray:
    from pytranskit.optrans.continuous.radoncdt import RadonCDT

    transform, flat, image = RadonCDT(ANGLES), np.ones_like(image), image + 1e-6
    found = transform.forward([0, 1], flat / flat.sum(), [0, 1], image / image.sum())
    return transform.inverse(found, flat, [0, 1]) if back else found


def radon_cdt(pool: Any, images: Tensor, back: bool = False) -> np.ndarray:
    """``(B, quantiles, 45)`` of images ``(B, 1, H, W)``; or the images that those give ``back``."""
    return np.stack(pool.map(partial(_radon, back=back), images[:, 0].double().numpy()))


def nearest_subspace(features: np.ndarray, labels: Tensor, unseen: np.ndarray) -> Tensor:
    """The predictions of ``RCDT_NS``, from Radon-CDTs that were made beforehand."""
    from pytranskit.classification.rcdt_ns import RCDT_NS

    model = RCDT_NS(int(labels.max()) + 1, ANGLES)
    model.rcdt_parallel = lambda made: made
    with contextlib.redirect_stdout(io.StringIO()):
        model.fit(features, labels.numpy())
        return torch.from_numpy(model.predict(unseen))


def signed_cdt(signals: Tensor, labels: Tensor, unseen: Tensor) -> Tensor:
    """The predictions of ``SCDT_NS``, from signals ``(B, 1, L)``."""
    from pytranskit.classification.scdt_ns import SCDT_NS

    model = SCDT_NS(int(labels.max()) + 1)
    with contextlib.redirect_stdout(io.StringIO()):
        model.fit(signals[:, 0].double().numpy(), labels.numpy())
        return torch.from_numpy(model.predict(unseen[:, 0].double().numpy()))
