"""Forward mode and higher orders: autograd on a solver's differentiable surrogate, by blocks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..kernels.interface import Batch, Inputs, SavedState
from ..measures.modes import is_capturing_graph
from ..measures.precision import full_precision
from ..solvers import fallback, layout, validation
from ..solvers.method import Method, Pair
from ..solvers.pairs import pairs, targets
from .allocation import allocate_zero_gradients
from .arguments import SolveArguments

# A tensor for each of the five inputs and for grad_output. None stands for zeros.
Direction = Sequence[Tensor | None]


def _compute_gradients(value: Tensor, leaves: list[Tensor], create_graph: bool) -> Sequence[Tensor]:
    if not value.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(value, leaves, create_graph=create_graph, materialize_grads=True)


def _differentiate_surrogate(
    surrogate: Callable[[Inputs[Tensor]], Tensor],
    leaves: list[Tensor],
    directions: list[Direction],
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Compute the gradient of the derivative of ``<grad_output, values>`` along ``directions``."""
    *inputs, grad_output = leaves
    with torch.enable_grad():
        value = (surrogate(Inputs(*inputs)) * grad_output).sum()
        for direction in directions:
            parts = {index: part for index, part in enumerate(direction) if part is not None}
            gradients = _compute_gradients(value, [leaves[k] for k in parts], create_graph=True)
            terms = zip(gradients, parts.values(), strict=True)
            value = torch.stack([(gradient * part).sum() for gradient, part in terms]).sum()
        indices = [index for index, is_needed in enumerate(needs_grad) if is_needed]
        gradients = _compute_gradients(value, [leaves[k] for k in indices], create_graph=False)
    gradient_by_index = dict(zip(indices, gradients, strict=True))
    return [gradient_by_index.get(index) for index in range(len(leaves))]


def _make_leaves(
    solver: Method, pair: Pair, grad_output: Tensor, requires_grad: Sequence[bool]
) -> list[Tensor]:
    """Copy the pair's inputs and ``grad_output`` to float64, repeating shared ones for each row."""
    target, reference, row_count = pair.target.block, pair.reference.block, len(grad_output)
    measures = target.points, target.weights, reference.points, reference.weights
    blur = grad_output.new_full((row_count,), solver.settings.blur, dtype=torch.float64)
    variables = [*(x.expand(row_count, *x.shape[1:]) for x in measures), blur, grad_output]
    return [
        variable.detach().to(torch.float64, copy=True).requires_grad_(flag)
        for variable, flag in zip(variables, requires_grad, strict=True)
    ]


def _select_direction(batch: Batch, pair: Pair, direction: Direction) -> Direction:
    """Select the pair's part of a direction."""
    *inputs, grad_output = (None if part is None else part.detach() for part in direction)
    if grad_output is not None:
        grad_output = grad_output[pair.target.block.rows, pair.number]
    return *layout.read_inputs(batch, pair, Inputs(*inputs)), grad_output


def _reject_legacy_vmap(*tensors: Tensor | None) -> None:
    """Raise for its batched tensors, which have no storage and hide ``requires_grad``."""
    try:
        _ = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
    except RuntimeError:
        raise RuntimeError(
            "vectorize=True and is_grads_batched support only the first backward pass of a "
            "transport. Omit that option, or use torch.func.hessian, jacfwd or vmap."
        ) from None


@torch.inference_mode(False)
def compute_derivative(
    arguments: SolveArguments,
    saved: SavedState,
    grad_output: Tensor,
    directions: Sequence[Direction],
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """See :func:`torch_lot.ops.autograd.compute_derivative`."""
    _reject_legacy_vmap(grad_output, *(part for direction in directions for part in direction))
    if not grad_output.is_cpu and is_capturing_graph():
        raise RuntimeError(
            "Forward-mode and higher-order derivatives of a transport cannot be captured in a "
            "CUDA graph: they need the torch solver, which synchronizes with the host."
        )
    solver, batch = arguments.get_solver(), arguments.detach_batch()
    masks = [needs_grad, *([part is not None for part in direction] for direction in directions)]
    requires_grad = [any(flags) for flags in zip(*masks, strict=True)]
    order = sum(any(mask[:-1]) for mask in masks)
    gradients = allocate_zero_gradients(batch, solver.dtype, Inputs(*needs_grad[:-1]))
    grad_grad_output = torch.zeros_like(grad_output) if needs_grad[-1] else None
    nan_mask = fallback.find_non_finite_targets(batch) if arguments.propagate_nan else None
    rows = None if nan_mask is None else (~nan_mask).nonzero()[:, 0]
    non_converged = validation.Shortfall(batch)
    blocks = targets(solver, batch, whole=True, extra=solver.replay_footprint(batch), rows=rows)
    with full_precision(grad_output.device), torch.no_grad():
        for pair in pairs(solver, batch, True, blocks):
            index = pair.target.block.rows, pair.number
            pair_state = layout.read_memo(batch, pair, saved)
            surrogate = solver.replay(pair, pair_state, order, Inputs(*requires_grad[:-1]))
            *pair_gradients, pair_grad_grad_output = _differentiate_surrogate(
                surrogate.values,
                _make_leaves(solver, pair, grad_output[index], requires_grad),
                [_select_direction(batch, pair, direction) for direction in directions],
                needs_grad,
            )
            layout.add_inputs(batch, pair, gradients, Inputs(*pair_gradients))
            if grad_grad_output is not None and pair_grad_grad_output is not None:
                grad_grad_output[index] = pair_grad_grad_output.to(grad_grad_output.dtype)
            non_converged.note(pair, surrogate.short)
    non_converged.warn(solver.settings)
    if nan_mask is not None:
        layout.fill_gradient_rows(batch, gradients, nan_mask, torch.nan)
        if grad_grad_output is not None:
            grad_grad_output[nan_mask] = torch.nan
    return [*gradients, grad_grad_output]
