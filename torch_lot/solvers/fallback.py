"""Recompute with the torch solver the rows that a fused kernel did not finish, on any device."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..kernels.interface import Batch, Inputs, KernelSettings, RowStatus, SolverOutput
from . import layout


def read_status(status: Tensor) -> ndarray:
    """Copy a kernel's status to the host. It is the only synchronization if all rows succeed."""
    return (status if status.is_cpu else status.cpu()).numpy()


def _may_be_non_finite(tensor: Tensor) -> bool:
    """Test in one reduction. A sum that overflows is a harmless false positive."""
    return not math.isfinite(tensor.sum().item())


def find_non_finite_targets(batch: Batch) -> Tensor | None:
    """Find the targets with a non-finite point or weight: a mask ``(B,)``, or None if none has."""
    points, weights, _ = batch.targets
    if not (_may_be_non_finite(points) or _may_be_non_finite(weights)):
        return None
    is_non_finite = ~(weights.isfinite() & points.isfinite().all(-1))
    mask = batch.targets.totals(is_non_finite.float()) > 0
    return mask if mask.any() else None


def _find_nan_rows(batch: Batch, propagate_nan: bool, grad_output: Tensor | None) -> Tensor | None:
    """Find the rows ``(B,)`` whose results are NaN, which the torch solver must not be given.

    The gradients of a paired batch are products with ``grad_output``, so they need no exception.
    """
    mask = find_non_finite_targets(batch) if propagate_nan else None
    if grad_output is None or batch.paired or not _may_be_non_finite(grad_output):
        return mask
    grad_mask = ~grad_output.isfinite().flatten(1).all(1)
    return grad_mask if mask is None else mask | grad_mask


def recompute_failed_rows(
    batch: Batch,
    settings: KernelSettings,
    status: Tensor | None,
    results: SolverOutput | Inputs[Tensor | None],
    recompute: Callable[[Tensor | None], None],
    has_empty_results: bool = False,
    grad_output: Tensor | None = None,
) -> None:
    """Complete the results of a forward or a backward pass, in place.

    Args:
        batch: The inputs.
        settings: They decide the results of empty and non-finite rows.
        status: The kernel's status ``(B, R)``. None means that no kernel ran, and that ``results``
            holds zeros.
        results: The forward pass's output, or the backward pass's gradients.
        recompute: Adds the torch solver's results for some row indices to zeros in ``results``, and
            raises or warns. It gets None, for all rows, only if ``status`` is None.
        has_empty_results: Whether the kernel wrote the results of empty rows.
        grad_output: The gradient with respect to the values, in a backward pass.
    """
    failed = None
    if status is not None:
        codes = read_status(status)
        if not np.count_nonzero(codes):
            return
        is_undefined = is_failed = codes.any(1)
        if settings.on_empty == "zeros":
            is_failed = (codes == RowStatus.NEEDS_FALLBACK).any(1)
            is_undefined = is_failed if has_empty_results else is_undefined
        if is_undefined.any():
            _fill_rows(batch, results, torch.from_numpy(is_undefined).to(status.device), 0)
        if not is_failed.any():
            return
        failed = torch.from_numpy(is_failed).to(status.device)
    nan_mask = _find_nan_rows(batch, settings.propagate_nan, grad_output)
    if nan_mask is not None:
        failed = ~nan_mask if failed is None else failed & ~nan_mask
    if failed is None:
        recompute(None)
    elif len(rows := failed.nonzero()[:, 0]):
        recompute(rows)
    if nan_mask is not None:  # last, so that `recompute` does not take NaN for an invalid row
        _fill_rows(batch, results, nan_mask, math.nan)


def _fill_rows(
    batch: Batch, results: SolverOutput | Inputs[Tensor | None], mask: Tensor, value: float
) -> None:
    if isinstance(results, SolverOutput):
        layout.fill_output_rows(batch, results, mask, value)
    else:
        layout.fill_gradient_rows(batch, results, mask, value)
