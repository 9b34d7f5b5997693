"""The two passes as torch operators, which are opaque to ``torch.compile``.

Each pass has two operators with one implementation. ``solve_transport`` and ``compute_vjp`` may
synchronize with the host, so their tag keeps them out of CUDA graphs. Their ``_async`` variants are
for the calls that never do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Inputs, SavedState, SolverOutput
from . import allocation, execution
from .arguments import SCHEMA, SolveArguments
from .routing import select_route, uses_asynchronous_kernel

# `torch.library.custom_op` would be shorter, but its first call imports the whole compiler.
library = torch.library.Library("torch_lot", "DEF")
HOST_SYNC_TAGS = (torch.Tag.cudagraph_unsafe,)
SOLVE_SIGNATURE = f"({SCHEMA}, bool save) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
VJP_SIGNATURE = (
    f"({SCHEMA}, Tensor saved_target, Tensor saved_reference, Tensor grad_output, "
    "bool[] needs_input_grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def _flatten_output(output: SolverOutput) -> tuple[Tensor, ...]:
    return output.values, output.error, output.iterations, *output.saved, output.status


def unflatten_output(flat: Sequence[Tensor]) -> SolverOutput:
    """Group the results of a solve operator."""
    values, error, iterations, saved_target, saved_reference, status = flat
    return SolverOutput(
        values, error, iterations, SavedState(saved_target, saved_reference), status
    )


def _replace_none(gradients: Inputs[Tensor | None], points: Tensor) -> tuple[Tensor, ...]:
    return tuple(points.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _solve(*flat: Any) -> tuple[Tensor, ...]:
    arguments, (save,) = SolveArguments.unflatten(flat)
    batch = arguments.detach_batch()
    route = select_route(arguments, batch)
    return _flatten_output(execution.run_forward(route, arguments, batch, save))


def _solve_fake(*flat: Any) -> tuple[Tensor, ...]:
    arguments, (save,) = SolveArguments.unflatten(flat)
    solver, batch = arguments.get_solver(needs_blur=False), arguments.detach_batch()
    return _flatten_output(allocation.allocate_output(solver, batch, save, zero=False))


def _compute_vjp(*flat: Any) -> tuple[Tensor, ...]:
    arguments, (*saved, grad_output, needs_input_grad) = SolveArguments.unflatten(flat)
    batch, needs_input_grad = arguments.detach_batch(), Inputs(*needs_input_grad)
    route = select_route(arguments, batch, needs_input_grad)
    gradients = execution.run_backward(
        route, arguments, batch, SavedState(*saved), grad_output.detach(), needs_input_grad
    )
    return _replace_none(gradients, arguments.points)


def _compute_vjp_fake(*flat: Any) -> tuple[Tensor, ...]:
    arguments, needs_input_grad = SolveArguments.unflatten(flat)[0], Inputs(*flat[-1])
    allocate = allocation.allocate_zero_gradients
    if uses_asynchronous_kernel(arguments, needs_input_grad):
        allocate = allocation.allocate_asynchronous_gradients
    gradients = allocate(arguments.detach_batch(), arguments.dtype, needs_input_grad)
    return _replace_none(gradients, arguments.points)


for _name, _signature, _implementation, _fake in (
    ("solve_transport", SOLVE_SIGNATURE, _solve, _solve_fake),
    ("compute_vjp", VJP_SIGNATURE, _compute_vjp, _compute_vjp_fake),
):
    for _variant, _tags in ((_name, HOST_SYNC_TAGS), (f"{_name}_async", ())):
        library.define(_variant + _signature, tags=_tags)
        library.impl(_variant, _implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"torch_lot::{_variant}", _fake, lib=library)


def _never_synchronizes(
    arguments: SolveArguments, needs_input_grad: Inputs[bool] | None = None
) -> bool:
    """An export gets False, since testing the kernel's limits would constrain its dynamic sizes."""
    if arguments.check_status or torch.compiler.is_exporting():
        return False
    return uses_asynchronous_kernel(arguments, needs_input_grad)


def call_solve(*flat: Any) -> tuple[Tensor, ...]:
    """Call the solve operator that suits the flat arguments, which end with ``save``."""
    arguments, _ = SolveArguments.unflatten(flat)
    if _never_synchronizes(arguments):
        return torch.ops.torch_lot.solve_transport_async(*flat)
    return torch.ops.torch_lot.solve_transport(*flat)


def call_compute_vjp(
    arguments: SolveArguments,
    saved: SavedState,
    grad_output: Tensor,
    needs_input_grad: Sequence[bool],
) -> tuple[Tensor, ...]:
    """Call the VJP operator that suits ``arguments``."""
    flat = *arguments.flatten(), *saved, grad_output, needs_input_grad
    if _never_synchronizes(arguments, Inputs(*needs_input_grad)):
        return torch.ops.torch_lot.compute_vjp_async(*flat)
    return torch.ops.torch_lot.compute_vjp(*flat)
