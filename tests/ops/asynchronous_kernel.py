"""A stand-in for the CUDA kernel: it keeps that contract on CPU tensors, by the Numba kernel."""

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torch_lot.kernels.interface import Inputs, RowStatus, SavedState
from torch_lot.ops.allocation import allocate_cpu_gradients
from torch_lot.ops.blur import compute_blur_derivative, read_blur
from torch_lot.ops.scaling import compute_feature_scales
from torch_lot.solvers import layout
from torch_lot.solvers.entropic.cpu import direct

MAX_REFERENCE_POINTS = 16
forward_calls, backward_calls = [], []  # the arguments of each call
failing_rows = {"forward": [], "backward": []}  # rows to report as NEEDS_FALLBACK


def supports_batch(batch, settings, needs_input_grad=None):
    if needs_input_grad is not None and needs_input_grad.reference_weights:
        return False
    size = batch.references.points.shape[1]
    return settings.dtype == torch.float32 and size <= MAX_REFERENCE_POINTS


def _classify_rows(status, settings, direction):
    """Return the masks of the rows that are NaN and of those that are zero."""
    status[failing_rows[direction]] = RowStatus.NEEDS_FALLBACK
    is_zero = (status == RowStatus.EMPTY).all(1) & (settings.on_empty == "zeros")
    return status.any(1) & ~is_zero, is_zero


@_disable_current_modes()
def run_forward(batch, blur, settings, output):
    forward_calls.append((batch, blur, settings))
    direct.run_forward(batch, blur, settings._replace(blur=read_blur(*blur)), output)
    if settings.scale_features:
        output.values.mul_(compute_feature_scales(batch.references.weights, settings.dtype))
    is_nan, is_zero = _classify_rows(output.status, settings, "forward")
    layout.fill_output_rows(batch, output, is_nan, torch.nan)
    layout.fill_output_rows(batch, output, is_zero, 0)


@_disable_current_modes()
def run_backward(batch, blur, settings, saved, grad_output, gradients):
    backward_calls.append((batch, blur, settings, gradients))
    settings = settings._replace(blur=read_blur(*blur))
    if settings.scale_features:
        grad_output = grad_output * compute_feature_scales(batch.references.weights, settings.dtype)
    needs_input_grad = Inputs._make(gradient is not None for gradient in gradients)
    results = allocate_cpu_gradients(batch, settings.dtype, needs_input_grad)
    status = direct.run_backward(batch, blur, settings, SavedState(*saved), grad_output, results)
    is_nan, is_zero = _classify_rows(status, settings, "backward")
    layout.fill_gradient_rows(batch, results, is_nan, torch.nan)
    layout.fill_gradient_rows(batch, results, is_zero, 0)
    if blur.change is not None and results.blur is not None:
        results.blur.mul_(compute_blur_derivative(settings.blur))
    for gradient, result in zip(gradients, results, strict=True):
        if gradient is not None:
            gradient.copy_(result)
    return status
