"""The fused CPU kernel of sliced transport: whole batches, straight from their storage."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...kernels.interface import Batch, Blur, Inputs, KernelSettings, SavedState, SolverOutput
from ...measures import Storage
from ..fallback import find_non_finite_targets
from ..jit.lanes import LANES
from ..settings import Settings
from ..tiling.rows import get_buffer, over_rows, plain, store_buffer
from . import lines, sets
from .method import Sliced
from .sorting import Job

LONGEST = 2**21  # points that the network sorts, on all threads; each takes up to 1 KiB
SHORT = 2**12  # points; a row of more is worth sorting by NumPy if it would leave most lanes idle


def _shares_points(targets: Storage) -> bool:
    """Whether one order should serve all rows. Few small images are sorted, without blanks."""
    points, weights, offsets = targets
    if offsets is not None or len(points) > 1:
        return False
    if len(weights) >= lines.FEW or weights.shape[1] <= SHORT:
        return len(weights) >= lines.FEW
    # A lone image's order will serve the next one too, but a lone cloud's will not.
    return len(weights) > 1 or torch.equal(points[0, 0, :-1], points[0, 1, :-1])


def _filled(values: ndarray) -> ndarray:
    """``(rows, k)`` with zeros after it, up to whole lanes."""
    out = np.zeros((len(values), values.shape[1] + -values.shape[1] % LANES), values.dtype)
    out[:, : values.shape[1]] = values
    return out


def _job(method: Sliced, batch: Batch) -> tuple[Job, ndarray]:
    """Also the group's directions ``(group * slices, group * d)``."""
    directions, targets = plain(batch.references.points, method.dtype)[0], batch.targets
    (slices, dim), group = directions.shape, 1
    if 2 * slices <= LANES:
        each = -(-targets.rows() // torch.get_num_threads())
        group = max(min(LANES // slices, each, 256 // dim, LONGEST // targets.longest() // dim), 1)
        blocks = np.eye(group, dtype=directions.dtype)[:, None, :, None] * directions[:, None]
        directions = blocks.reshape(group * slices, group * dim)
    tiles = _filled(directions.T).reshape(group * dim, -1, LANES).swapaxes(0, 1).copy()
    most = LONGEST if len(directions) >= lines.FEW else SHORT
    return Job(tiles, group, slices, method.quantiles, most, method.unit(slices)), directions


def _over_sets(kernel: Any, method: Sliced, targets: Storage, job: Job, *rest: Any) -> ndarray:
    dtypes = method.dtype, torch.float64 if targets.weights.itemsize > 4 else torch.float32
    threads = max(LONGEST // min(targets.longest(), job.most), 1)
    return over_rows(kernel, targets, dtypes, 4 * job.slices, job, *rest, most=threads)


def _given(batch: Batch) -> lines.Given:
    points, weights, _ = batch.targets
    return lines.Given(points[0].double(), weights, batch.references.points[0].double())


@lru_cache(maxsize=16)
def _make_solver(dtype: torch.dtype, quantile_count: float) -> Sliced:
    return Sliced(dtype, Settings(), quantile_count)


def supports_batch(
    batch: Batch, settings: KernelSettings, needs_input_grad: Inputs[bool] | None = None
) -> bool:
    """Reject a backward pass with a non-finite target, which its kernels do not detect."""
    if needs_input_grad is None or not settings.propagate_nan:
        return True
    return find_non_finite_targets(batch) is None


def run_forward(batch: Batch, blur: Blur, settings: KernelSettings, output: SolverOutput) -> None:
    """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
    solver, targets = _make_solver(settings.dtype, settings.parameter), batch.targets
    values, status = output.values.numpy()[:, 0], output.status.numpy()
    if _shares_points(targets):
        status[:, 0] = lines.solve(solver, _given(batch), values)
    else:
        job, flat_values = _job(solver, batch)[0], values.reshape(-1, solver.quantiles)
        status[:, 0] = _over_sets(sets.solve_rows, solver, targets, job, flat_values)


def run_backward(
    batch: Batch,
    blur: Blur,
    settings: KernelSettings,
    saved: SavedState,
    grad_output: Tensor,
    gradients: Inputs[Tensor | None],
) -> Tensor:
    """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
    solver, targets = _make_solver(settings.dtype, settings.parameter), batch.targets
    (_, slice_count, dim), dtype = batch.references.points.shape, settings.dtype
    grad_values = plain(grad_output, dtype)[:, 0]
    buffers = points, weights, directions = (
        get_buffer(gradients.points, dtype, dim),
        get_buffer(gradients.weights, torch.float64 if targets.weights.itemsize > 4 else dtype),
        get_buffer(gradients.reference_points, dtype, slice_count, dim),
    )
    points[:] = weights[:] = directions[:] = 0
    status = np.zeros((len(grad_values), 1), np.int8)
    if _shares_points(targets):
        lines.pull_back(solver, _given(batch), grad_values, buffers)
    else:
        job, group_directions = _job(solver, batch)
        inputs = _filled(group_directions), grad_values.reshape(-1, solver.quantiles)
        results = points, weights, directions.reshape(-1, dim)
        status[:, 0] = _over_sets(sets.pull_back_rows, solver, targets, job, inputs, results)
    store_buffer(gradients.points, points)
    store_buffer(gradients.weights, weights)
    store_buffer(gradients.reference_points, directions)
    return torch.from_numpy(status)
