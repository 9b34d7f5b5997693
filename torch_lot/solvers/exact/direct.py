"""The fused CPU kernel of exact maps and distances: whole batches, straight from their storage."""

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import Batch, Blur, Inputs, KernelSettings, SavedState, SolverOutput
from ..fallback import find_non_finite_targets
from ..jit.threads import arrays, share
from ..tiling.products import LONG_SCORE
from ..tiling.rows import get_buffer, offsets_of, over_rows, plain, store_buffer
from .backward import pull_back_rows
from .forward import solve_rows
from .method import nudge
from .simplex import LARGEST_TABLE

SMALL_TABLE = 2**16  # scores that stay in cache; more, if they are short, are faster to compute


def supports_batch(
    batch: Batch, settings: KernelSettings, needs_input_grad: Inputs[bool] | None = None
) -> bool:
    """Reject 1-D solves, which torch sorts in batches, and the backward pass of a distance.

    The backward kernel reads only the saved plans, so it cannot detect a non-finite target.
    """
    if needs_input_grad is None:
        return batch.references.points.shape[2] > 1
    if settings.problem == "distance":
        return False
    return not settings.propagate_nan or find_non_finite_targets(batch) is None


def run_forward(batch: Batch, blur: Blur, settings: KernelSettings, output: SolverOutput) -> None:
    """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
    targets, references, _ = batch
    maps, status = output.values.numpy(), output.status.numpy()
    saved_target, saved_reference = output.saved.target.numpy(), output.saved.reference.numpy()
    points = plain(references.points, torch.float64)
    weights = plain(references.weights, torch.float64)
    (reference_count, size, dim), width = points.shape, saved_reference.shape[3]
    perturbation, squares = nudge(dim, size), np.empty((0, 0), maps.dtype)
    if settings.problem == "distance":  # a distance has no ties to break
        perturbation, squares, maps = np.zeros_like(perturbation), maps, np.empty((0, 0, 0, 0))
    saved_target = saved_target.reshape(targets.weights.numel(), reference_count, width)
    results = maps, squares, saved_target, saved_reference
    max_point_count = (LARGEST_TABLE if dim > LONG_SCORE else SMALL_TABLE) // size
    point_dtype = torch.float64 if targets.points.dtype == torch.float64 else torch.float32
    dtypes = point_dtype, torch.float64
    for index in range(reference_count):
        job = points[index], weights[index], perturbation, index, max_point_count
        status[:, index] = over_rows(solve_rows, targets, dtypes, 4 * size, job, results)


def run_backward(
    batch: Batch,
    blur: Blur,
    settings: KernelSettings,
    saved: SavedState,
    grad_output: Tensor,
    gradients: Inputs[Tensor | None],
) -> Tensor:
    """See :class:`~torch_lot.kernels.interface.FusedKernel`. Every row succeeds."""
    row_count, reference_count, size, dim = grad_output.shape
    point_count = batch.targets.weights.numel()
    saved_target, saved_reference = arrays(*saved)
    plans = saved_target.reshape(point_count, reference_count, -1), saved_reference
    points = get_buffer(gradients.points, settings.dtype, dim)
    points[-1] = 0  # a batch of empty rows stores one point, which is in none of them
    cost = (point_count // row_count + size) * (1 + dim // 8)
    offsets, grad_maps = offsets_of(batch.targets), plain(grad_output, settings.dtype)
    share(pull_back_rows, range(row_count), cost, offsets, plans, grad_maps, points)
    store_buffer(gradients.points, points)
    return torch.from_numpy(np.zeros((row_count, reference_count), np.int8))
