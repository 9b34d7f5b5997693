"""The :class:`~torch_lot.kernels.interface.FusedKernel` for entropic maps on CUDA.

Both passes make the same sequence of launches, and neither reads a value on the host:

1. ``preparation.py``. In up to three dimensions, one launch centers each measure and packs the
   points that have weight. In more, one launch centers them and another stores the scores.
2. ``float32.py`` solves each ordinary row, and stores its maps or its gradients.
3. ``float64.py`` recomputes the other rows, and stores every row's status.

The backward pass prepares its batch again, so only the potentials are saved between the passes.
"""

from typing import Any

import torch
from torch import Tensor

from .. import constants
from ..interface import Batch, Blur, Inputs, KernelSettings, SavedState, SolverOutput
from . import launch
from .arguments import BatchArguments, ForwardOutputs, Gradients, PassSettings, Shape, Workspace
from .float32 import ESTIMATE_LENGTH
from .preparation import HEADER_LENGTH
from .tiling import MAX_PACKED_DIM, BatchSizes, ceil_div, get_padded_size, plan_launches

MAX_REFERENCE_SIZE = 128  # the Hessian is held in registers
MAX_DIM = 8192  # so is the center
MAX_ROW_PAIRS = 2**24  # one program iterates over a row's whole plan
MAX_STORED_SCORES = 2**26  # in a batch, unless its points take more memory
MAX_GRID_AXIS = 65535
MAX_BACKWARD_ITERATIONS = 500  # a row that needs more is faster with Newton steps


def supports_batch(
    batch: Batch, settings: KernelSettings, needs_input_grad: Inputs[bool] | None = None
) -> bool:
    """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
    if batch.paired or settings.dtype != torch.float32:
        return False
    if needs_input_grad is not None and needs_input_grad.reference_weights:
        return False
    points, weights, offsets = batch.targets
    reference_count, size, dim = batch.references.points.shape
    if size > MAX_REFERENCE_SIZE or dim > MAX_DIM or reference_count > MAX_GRID_AXIS:
        return False
    # Offsets within a row are 32-bit, and one row of a ragged batch may hold all of its points.
    max_count = weights.shape[-1]
    span = max(max_count * points.stride(-2) + dim * points.stride(-1), 2 * max_count * size)
    if max(span, max_count * dim * reference_count) >= 2**31:
        return False
    row_count = 1 if offsets is None else max(offsets.shape[0] - 1, 1)
    if max_count * size > MAX_ROW_PAIRS * row_count:
        return False
    if dim <= MAX_PACKED_DIM or reference_count * size <= dim:
        return True
    return weights.numel() * reference_count * size <= MAX_STORED_SCORES


def _get_strides(points: Tensor) -> tuple[int, int, int]:
    """Return the row, point and column strides of dense, shared or ragged points."""
    *row_stride, point_stride, column_stride = points.stride()
    has_rows = bool(row_stride) and points.shape[0] > 1
    return row_stride[0] if has_rows else 0, point_stride, column_stride


def _run_pass(
    batch: Batch,
    blur: Blur,
    pass_settings: PassSettings,
    statuses: Tensor,
    arguments: dict[str, Any],
) -> None:
    """Allocate the workspace and make the launches. ``arguments`` has those of one pass alone."""
    points, weights, offsets = batch.targets
    row_count, total = statuses.shape[0], weights.numel()
    if row_count == 0:
        return
    reference_count, size, dim = batch.references.points.shape
    is_backward = arguments["grad_output"] is not None
    is_splittable = not (is_backward and arguments["gradients"].needs_weights)
    sizes = BatchSizes(
        row_count, ceil_div(total, row_count), dim, reference_count, size, is_splittable
    )
    launches = plan_launches(sizes, is_backward)
    solve_count, split_count = row_count * reference_count, launches[-2].grid[1]
    tile_width = (1 + is_backward) * reference_count * get_padded_size(size)
    lengths = (
        (reference_count + row_count) * (HEADER_LENGTH.value + 2 * dim),
        reference_count * size + total,
        total * (dim + 1 if dim <= MAX_PACKED_DIM else tile_width),
        solve_count * split_count * ESTIMATE_LENGTH.value,
    )
    device = points.device
    arguments.update(
        Shape(weights.shape[-1], size, dim, *_get_strides(points))._asdict(),
        batch=BatchArguments(
            points,
            weights.contiguous(),
            None if offsets is None else offsets.to(device, non_blocking=True),
            batch.references.points.contiguous(),
            batch.references.weights.contiguous(),
            reference_count,
            *blur,
        ),
        settings=pass_settings,
        workspace=Workspace(*[torch.empty(n, dtype=torch.float32, device=device) for n in lengths]),
        statuses=statuses,
        solve_count=solve_count,
        split_count=split_count,
    )
    specialization = device, launch.describe_specialization(arguments.values())
    with torch.cuda.device_of(points):
        for each in launches:
            launch.launch_kernel(each, arguments, specialization)


def _make_pass_settings(
    settings: KernelSettings, max_iterations: int, max_newton_steps: int
) -> PassSettings:
    empty_is_zero = settings.on_empty == "zeros"
    return PassSettings(
        float(settings.tol),
        max_iterations,
        max_newton_steps,
        empty_is_zero,
        settings.scale_features,
    )


def run_forward(batch: Batch, blur: Blur, settings: KernelSettings, output: SolverOutput) -> None:
    """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
    reserved = constants.NEWTON_RESERVED_ITERATIONS
    max_iter = min(int(settings.max_iter), 2**30)
    newton_steps = reserved if max_iter >= 5 * reserved else 0
    potentials = output.saved.reference
    outputs = ForwardOutputs(*output[:3], potentials, potentials.numel() > 0)
    pass_settings = _make_pass_settings(settings, max_iter - newton_steps, newton_steps)
    _run_pass(batch, blur, pass_settings, output.status, {"outputs": outputs, "grad_output": None})


def run_backward(
    batch: Batch,
    blur: Blur,
    settings: KernelSettings,
    saved: SavedState,
    grad_output: Tensor,
    gradients: Inputs[Tensor | None],
) -> Tensor:
    """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
    row_count, reference_count = batch.shape()
    stored_shape, dim = batch.targets.weights.shape, batch.targets.points.shape[-1]
    statuses = grad_output.new_empty((row_count, reference_count), dtype=torch.int8)
    grad_output = grad_output.to(torch.float32).contiguous()
    points, weights = gradients.points, gradients.weights
    if reference_count > 1:  # each reference has its own part, so that no two programs share one
        shape = *stored_shape, reference_count
        points = None if points is None else grad_output.new_empty(*stored_shape, shape[-1] * dim)
        weights = None if weights is None else grad_output.new_empty(shape)
    if batch.targets.offsets is not None and stored_shape[0] == 1:
        for gradient in (points, weights):  # the one point of a batch of empty rows is in no row
            if gradient is not None:
                gradient.zero_()

    buffers = points, weights, gradients.reference_points, gradients.blur
    strides = (16, 16, 1) if points is None else _get_strides(points)
    arguments = {
        "potentials": saved.reference.contiguous(),
        "grad_output": grad_output,
        # A buffer that is not written still needs a pointer, or Triton would compile a variant.
        "gradients": Gradients(
            *[grad_output if buffer is None else buffer for buffer in buffers],
            *[buffer is not None for buffer in buffers],
        ),
        "grad_row_stride": strides[0],
        "grad_point_stride": strides[1],
        "grad_column_stride": strides[2],
    }
    pass_settings = _make_pass_settings(
        settings, MAX_BACKWARD_ITERATIONS, constants.MAX_NEWTON_STEPS
    )
    _run_pass(batch, blur, pass_settings, statuses, arguments)
    if reference_count > 1 and points is not None and gradients.points is not None:
        gradients.points.copy_(points.unflatten(-1, (reference_count, dim)).sum(-2))
    if reference_count > 1 and weights is not None and gradients.weights is not None:
        gradients.weights.copy_(weights.sum(-1))
    return statuses
