"""Bypass torch's dispatcher in plain eager mode, where it would cost more than a small solve."""

import math
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Inputs, SavedState, SolverOutput
from ..measures.modes import is_plain_eager
from . import autograd, execution
from .arguments import INPUT_COUNT, SolveArguments
from .blur import compute_blur_derivative
from .routing import select_route
from .scaling import compute_feature_scales

_get_requires_grad = attrgetter("requires_grad")


def _flatten_in_place(values: Tensor, channels: int) -> Tensor:
    """Reshape to ``(B / channels, -1)``. A view would forbid in-place operations on the result."""
    row_count, *row_shape = values.shape
    return values.resize_(row_count // channels, channels * math.prod(row_shape))


def _sum_over_rows(gradient: Tensor | None, tensor: Tensor) -> Tensor | None:
    """Reduce the gradient of a reference or the blur. Autograd reduces that of a shared grid."""
    if gradient is None or gradient.dim() == tensor.dim():
        return gradient
    return gradient.sum(0) if tensor.dim() else gradient.sum()


def _compute_differentiable_vjp(
    arguments: SolveArguments,
    saved: SavedState,
    grad_output: Tensor,
    needs_input_grad: Inputs[bool],
    scale_features: bool,
) -> list[Tensor | None]:
    """Compute the VJP through the operators, for double backward or a batched ``grad_output``."""
    if scale_features:
        scales = compute_feature_scales(arguments.reference_weights, grad_output.dtype)
        grad_output = grad_output * scales
    resolved = arguments.resolve_blur()
    needs_grad = *needs_input_grad, False
    *gradients, grad_blur, _ = autograd.compute_derivative(
        resolved, saved, grad_output, [], needs_grad
    )
    if grad_blur is not None and arguments.blur_change is not None:
        grad_blur = grad_blur * compute_blur_derivative(resolved.blur)
    return [*gradients, grad_blur]


class _Solve(torch.autograd.Function):
    """Takes the five inputs, their ``SolveArguments``, ``scale_features`` and a list or None.

    The list receives the whole ``SolverOutput``. Without one, the values are flattened.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        arguments, scale_features, outputs = inputs[INPUT_COUNT:]
        batch = arguments.get_batch()
        ctx.route = route = select_route(arguments, batch, None, scale_features)
        output = execution.run_forward(route, arguments, batch, save=True)
        ctx.constants, ctx.value_shape = arguments[INPUT_COUNT:-1], output.values.shape
        ctx.save_for_backward(*arguments[:INPUT_COUNT], arguments.blur_change, *output.saved)
        if outputs is None:
            return _flatten_in_place(output.values, route.solver.settings.channels)
        outputs.append(output)
        return output.values

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, blur_change, saved_target, saved_reference = ctx.saved_tensors
        arguments = SolveArguments._make((*tensors, *ctx.constants, blur_change))
        saved, route = SavedState(saved_target, saved_reference), ctx.route
        grad_output = grad_outputs[0].reshape(ctx.value_shape)
        needs_input_grad = Inputs(*ctx.needs_input_grad[:INPUT_COUNT])
        if is_plain_eager(grad_output) and not torch.is_grad_enabled():
            row_gradients = execution.run_backward(
                route, arguments, arguments.get_batch(), saved, grad_output, needs_input_grad
            )
            gradients = list(map(_sum_over_rows, row_gradients, tensors))
        else:
            gradients = _compute_differentiable_vjp(
                arguments, saved, grad_output, needs_input_grad, route.settings.scale_features
            )
        return *gradients, None, None, None


def _requires_grad(inputs: Inputs[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(map(_get_requires_grad, inputs))


def solve(arguments: SolveArguments, inputs: Inputs[Tensor], save: bool) -> SolverOutput:
    """Implement :func:`.dispatch.solve`. ``inputs`` is ``arguments.get_inputs()``."""
    if not _requires_grad(inputs):
        batch = arguments.get_batch()
        return execution.run_forward(select_route(arguments, batch), arguments, batch, save)
    outputs: list[SolverOutput] = []
    values = _Solve.apply(*inputs, arguments, False, outputs)
    return SolverOutput(values, *outputs[0][1:])


def solve_flat(arguments: SolveArguments, inputs: Inputs[Tensor], scale_features: bool) -> Tensor:
    """Implement :func:`.dispatch.solve_flat`, for scales that need no gradient."""
    if _requires_grad(inputs):
        return _Solve.apply(*inputs, arguments, scale_features, None)
    batch = arguments.get_batch()
    route = select_route(arguments, batch, None, scale_features)
    values = execution.run_forward(route, arguments, batch, save=False).values
    return _flatten_in_place(values, route.solver.settings.channels)
