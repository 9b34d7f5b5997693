"""Allocate the outputs and gradients that a kernel or the torch solver fills."""

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import Batch, Inputs, SavedState, SolverOutput
from ..solvers import layout
from ..solvers.method import Method
from ..solvers.tiling.rows import NUMPY


def allocate_output(solver: Method, batch: Batch, save: bool, zero: bool) -> SolverOutput:
    """Allocate on the batch's device. The saved state has width 0 unless ``save`` is true."""
    values, rows, target, reference = layout.get_output_shapes(solver, batch, save)
    points, dtype = batch.targets.points, solver.dtype
    allocate = points.new_zeros if zero else points.new_empty
    return SolverOutput(
        allocate(values, dtype=dtype),
        allocate(rows, dtype=dtype),
        allocate(rows, dtype=torch.int64),
        SavedState(allocate(target, dtype=torch.float64), allocate(reference, dtype=torch.float64)),
        allocate(rows, dtype=torch.int8),
    )


def allocate_cpu_output(solver: Method, batch: Batch, save: bool) -> SolverOutput:
    """Allocate for a CPU kernel: zeros, except for the values. NumPy has the lower overhead."""
    values, rows, target, reference = layout.get_output_shapes(solver, batch, save)
    dtype, wrap = NUMPY[solver.dtype], torch.from_numpy
    return SolverOutput(
        wrap(np.empty(values, dtype)),
        wrap(np.zeros(rows, dtype)),
        wrap(np.zeros(rows, np.int64)),
        SavedState(wrap(np.zeros(target)), wrap(np.zeros(reference))),
        wrap(np.zeros(rows, np.int8)),
    )


def _list_gradient_specs(
    batch: Batch, dtype: torch.dtype, needs_input_grad: Inputs[bool]
) -> list[tuple[tuple[int, ...], torch.dtype] | None]:
    """List shapes and dtypes. A gradient has the solve's dtype, unless its input is float64."""
    targets, references = batch.targets, batch.references
    inputs = targets.points, targets.weights, references.points, references.weights, targets.points
    specs = zip(layout.input_shapes(batch), inputs, needs_input_grad, strict=True)
    return [
        (shape, torch.float64 if tensor.dtype is torch.float64 else dtype) if is_needed else None
        for shape, tensor, is_needed in specs
    ]


def allocate_zero_gradients(
    batch: Batch, dtype: torch.dtype, needs_input_grad: Inputs[bool]
) -> Inputs[Tensor | None]:
    """Allocate zeros, in which the torch solver accumulates."""
    allocate = batch.targets.points.new_zeros
    specs = _list_gradient_specs(batch, dtype, needs_input_grad)
    return Inputs._make([spec and allocate(spec[0], dtype=spec[1]) for spec in specs])


def allocate_cpu_gradients(
    batch: Batch, dtype: torch.dtype, needs_input_grad: Inputs[bool]
) -> Inputs[Tensor | None]:
    """Allocate uninitialized gradients of the same shapes and dtypes, through NumPy."""
    specs = _list_gradient_specs(batch, dtype, needs_input_grad)
    return Inputs._make(
        [spec and torch.from_numpy(np.empty(spec[0], NUMPY[spec[1]])) for spec in specs]
    )


def allocate_asynchronous_gradients(
    batch: Batch, dtype: torch.dtype, needs_input_grad: Inputs[bool]
) -> Inputs[Tensor | None]:
    """Allocate uninitialized gradients that autograd need not cast or copy.

    The targets' gradients have their inputs' dtypes, and the points' gradient has its input's
    memory layout. A gradient that is then summed over the rows has the solve's ``dtype``.
    """
    points, weights, _ = batch.targets
    shapes = layout.input_shapes(batch)
    grad_points = None
    if needs_input_grad.points and points.shape == shapes.points:
        grad_points = torch.empty_like(points)
    elif needs_input_grad.points:
        grad_points = points.new_empty(shapes.points, dtype=dtype)
    grad_weights = weights.new_empty(shapes.weights) if needs_input_grad.weights else None
    shared = [
        points.new_empty(shape, dtype=dtype) if is_needed else None
        for shape, is_needed in zip(shapes[2:], needs_input_grad[2:], strict=True)
    ]
    return Inputs(grad_points, grad_weights, *shared)
