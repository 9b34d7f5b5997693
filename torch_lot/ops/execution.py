"""Run one pass on real tensors: the route's kernel, then the torch solver where it is needed.

The operators and the eager bypass both end here.
"""

from torch import Tensor

from ..kernels.interface import Batch, Blur, Inputs, SavedState, SolverOutput
from ..measures.modes import is_capturing_graph
from ..solvers import fallback, loop
from . import allocation
from .arguments import SolveArguments
from .blur import compute_blur_derivative
from .routing import Route
from .scaling import get_constant_scales


def _must_read_status(route: Route, arguments: SolveArguments) -> bool:
    return not route.is_asynchronous or (arguments.check_status and not is_capturing_graph())


def run_forward(route: Route, arguments: SolveArguments, batch: Batch, save: bool) -> SolverOutput:
    """Solve ``batch``, which is that of ``arguments``. Autograd must not be recording it."""
    kernel, is_asynchronous, solver, settings = route
    if is_asynchronous:
        output = allocation.allocate_output(solver, batch, save, zero=False)
    else:
        solver.check(batch)
        if kernel is not None and kernel.supports_batch(batch, settings):
            output = allocation.allocate_cpu_output(solver, batch, save)
        else:
            kernel, output = None, allocation.allocate_output(solver, batch, save, zero=True)
    if kernel is not None:
        kernel.run_forward(batch, Blur(arguments.blur, arguments.blur_change), settings, output)
    if _must_read_status(route, arguments):

        def recompute(rows: Tensor | None) -> None:
            fallback_solver = solver
            if is_asynchronous:
                fallback_solver = arguments.get_solver()
                fallback_solver.check(batch)
            loop.solve(fallback_solver, batch, save, output, rows)
            if is_asynchronous and settings.scale_features:
                output.values[rows] *= get_constant_scales(batch.references.weights, output.values)

        status = None if kernel is None else output.status
        fallback.recompute_failed_rows(batch, settings, status, output, recompute, is_asynchronous)
    if settings.scale_features and not is_asynchronous:
        output.values.mul_(get_constant_scales(batch.references.weights, output.values))
    return output


def run_backward(
    route: Route,
    arguments: SolveArguments,
    batch: Batch,
    saved: SavedState,
    grad_output: Tensor,
    needs_input_grad: Inputs[bool],
) -> Inputs[Tensor | None]:
    """Compute each row's part of the VJP with respect to ``arguments.get_inputs()``."""
    kernel, is_asynchronous, solver, settings = route
    if is_asynchronous:
        allocate = allocation.allocate_asynchronous_gradients
    else:
        grad_output = _compute_grad_maps(route, batch, grad_output)
        if kernel is not None and kernel.supports_batch(batch, settings, needs_input_grad):
            allocate = allocation.allocate_cpu_gradients
        else:
            kernel, allocate = None, allocation.allocate_zero_gradients
    gradients, status = allocate(batch, settings.dtype, needs_input_grad), None
    if kernel is not None:
        blur = Blur(arguments.blur, arguments.blur_change)
        status = kernel.run_backward(batch, blur, settings, saved, grad_output, gradients)
    # An asynchronous kernel differentiates with respect to blur_change; the others, to the blur.
    grad_change = None if arguments.blur_change is None else gradients.blur
    if _must_read_status(route, arguments):

        def recompute(rows: Tensor | None) -> None:
            fallback_solver, grad_maps = solver, grad_output
            if is_asynchronous:
                fallback_solver = arguments.get_solver()
                grad_maps = _compute_grad_maps(route, batch, grad_output)
            loop.compute_vjp(fallback_solver, batch, saved, grad_maps, gradients, rows)
            if is_asynchronous and grad_change is not None:
                grad_change[rows] *= compute_blur_derivative(fallback_solver.settings.blur)

        fallback.recompute_failed_rows(
            batch, settings, status, gradients, recompute, is_asynchronous, grad_output
        )
    if grad_change is not None and not is_asynchronous:
        grad_change.mul_(compute_blur_derivative(settings.blur))
    return gradients


def _compute_grad_maps(route: Route, batch: Batch, grad_output: Tensor) -> Tensor:
    if not route.settings.scale_features:
        return grad_output
    return grad_output * get_constant_scales(batch.references.weights, grad_output)
