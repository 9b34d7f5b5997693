"""The fused CPU kernel of unbalanced transport: whole batches, straight from their storage."""

from functools import lru_cache

import torch
from torch import Tensor

from ....kernels.interface import (
    Batch,
    Blur,
    Inputs,
    KernelSettings,
    RowStatus,
    SavedState,
    SolverOutput,
)
from ....measures import Storage
from ...entropic.cpu.direct import Launcher, supports_gradients
from ...entropic.problem import Solution
from ...method import Context, Pair
from ..problem import horizon, resolved
from .backward import pull_back_rows
from .forward import solve_rows


@lru_cache(maxsize=16)
def _make_launcher(settings: KernelSettings) -> Launcher:
    blur, reach = settings.blur, float(settings.parameter)
    lengths = reach, horizon(blur, reach)
    return Launcher(solve_rows, pull_back_rows, resolved(blur, reach, settings.dtype), (lengths,))


def supports_batch(
    batch: Batch, settings: KernelSettings, needs_input_grad: Inputs[bool] | None = None
) -> bool:
    """Accept a batch unless a gradient is not supported."""
    return supports_gradients(batch, needs_input_grad)


def run_forward(batch: Batch, blur: Blur, settings: KernelSettings, output: SolverOutput) -> None:
    """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
    _make_launcher(settings).run_forward(batch, settings, output)


def run_backward(
    batch: Batch,
    blur: Blur,
    settings: KernelSettings,
    saved: SavedState,
    grad_output: Tensor,
    gradients: Inputs[Tensor | None],
) -> Tensor:
    """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
    return _make_launcher(settings).run_backward(batch, settings, saved, grad_output, gradients)


def solve_in_float64(solver: Context, pair: Pair) -> tuple[Solution, Tensor]:
    """Solve a pair with the float64 kernel. Also return a mask ``(b,)`` of the solved rows."""
    targets, reference = (Storage(side.block.points, side.block.weights, None) for side in pair[:2])
    row_count, (_, size, dim) = len(targets.weights), reference.points.shape
    options = solver.settings
    settings = KernelSettings(
        torch.float64, options.tol, options.max_iter, "raise", solver.parameter, blur=options.blur
    )
    potentials = targets.points.new_zeros(row_count, 1, size, 1, dtype=torch.float64)
    output = SolverOutput(
        values=potentials.new_zeros(row_count, 1, size, dim + 1),
        error=potentials.new_zeros(row_count, 1),
        iterations=potentials.new_zeros(row_count, 1, dtype=torch.int64),
        saved=SavedState(potentials[..., :0], potentials),
        status=potentials.new_zeros(row_count, 1, dtype=torch.int8),
    )
    _make_launcher(settings).run_forward(Batch(targets, reference), settings, output)
    fields = output.values, potentials[..., 0], output.error, output.iterations
    return Solution(*(field[:, 0] for field in fields)), output.status[:, 0] == RowStatus.SUCCESS
