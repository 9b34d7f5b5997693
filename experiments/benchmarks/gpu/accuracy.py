"""The float64 oracle, and errors against it."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from experiments.benchmarks.gpu.timing import create_step
from torch_lot import LOTEmbedding, LOTPool

ORACLE_TOLERANCE = 1e-9


def solve_oracle(
    layer: LOTEmbedding | LOTPool, x: Tensor, cotangent: Tensor, device: torch.device, **kwargs: Any
) -> dict[str, Tensor]:
    """Run a step of ``layer`` on ``device`` in float64. The results are on the device of ``x``."""
    oracle = copy.deepcopy(layer).to(device).double()
    oracle.tol = ORACLE_TOLERANCE
    kwargs = {
        name: value.to(device) if isinstance(value, Tensor) else value
        for name, value in kwargs.items()
    }
    step = create_step(oracle, x.to(device).double(), cotangent.to(device).double(), **kwargs)
    return {name: value.to(x.device) for name, value in step().items()}


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Compute ``|actual - expected| / |expected|`` over the rows that ``expected`` has.

    The result is NaN if any element of ``actual`` is not finite, in any row.
    """
    if not actual.isfinite().all():
        return torch.nan
    rows = actual[: len(expected)] if expected.dim() else actual
    return ((rows.double() - expected).norm() / expected.norm()).item()


def format_max_error(errors: Iterable[float]) -> str:
    """Format the largest of ``errors`` as a percentage. Unlike ``max``, this propagates NaN."""
    return f"{100 * torch.tensor(list(errors)).max().item():.3f}%"
