"""Derivatives of a solve: of any order, in either mode, and under ``vmap``.

Let ``phi = <grad_output, values>``, a function of six variables: the five inputs and
``grad_output``. Every derivative of the values is the gradient of the directional derivative of
``phi`` along ``k`` directions. The backward pass has ``k = 0``; forward mode is the gradient with
respect to ``grad_output`` at ``k = 1``. That form is symmetric, and linear in each direction, so
its own derivatives have the same form.

Each function's ``forward`` gets plain tensors, so it may iterate and read values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..kernels.interface import SavedState
from ..solvers import layout, validation
from ..solvers.methods import METHODS
from . import higher_order, operators, vmap
from .arguments import INPUT_COUNT, SolveArguments
from .higher_order import Direction
from .operators import SOLVE_SIGNATURE, library

VARIABLE_COUNT = INPUT_COUNT + 1


def is_transformed(tensor: Tensor) -> bool:
    """Test whether forward mode or a ``torch.func`` transform tracks ``tensor``."""
    is_wrapped = torch.func.debug_unwrap(tensor, recurse=False) is not tensor
    return is_wrapped or forward_ad.unpack_dual(tensor).tangent is not None


def requires_derivative(*tensors: Tensor) -> bool:
    """Test whether any derivative with respect to one of ``tensors`` could be requested."""
    is_recording = torch.is_grad_enabled()
    return any((is_recording and x.requires_grad) or is_transformed(x) for x in tensors)


def check_not_transformed(name: str, *tensors: Tensor) -> None:
    """Raise where a non-differentiable result would otherwise get a derivative of zero."""
    if any(map(is_transformed, tensors)):
        raise RuntimeError(f"{name} has no derivative: use it outside torch.func and forward mode.")


def solve(*flat: Any) -> tuple[Tensor, ...]:
    """Call the solve operator with all its derivatives, saving its state if any is required."""
    if requires_derivative(*flat[:INPUT_COUNT]):
        return _Solve.apply(*flat[:-1], True)
    return operators.call_solve(*flat)


def compute_derivative(
    arguments: SolveArguments,
    saved: SavedState,
    grad_output: Tensor,
    directions: Sequence[Direction],
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Compute those of the six gradients that are in ``needs_grad``, with a part for every row."""
    masks = [[part is not None for part in direction] for direction in directions]
    if not all(any(mask) for mask in (needs_grad, *masks)):
        return [None] * VARIABLE_COUNT
    for mask in (needs_grad, *masks):
        validation.check_derivatives(METHODS[arguments.problem].differentiable, mask[:-1])
    if masks and not any(masks[-1][:-1]) and not needs_grad[-1]:  # phi is linear in grad_output
        tangent = directions[-1][-1]
        assert tangent is not None
        remaining = [(*direction[:-1], None) for direction in directions[:-1]]
        return compute_derivative(arguments, saved, tangent, remaining, needs_grad)
    parts = [part for direction in directions for part in direction]
    gradients = iter(
        _Derivative.apply(*arguments.flatten(), *saved, grad_output, tuple(needs_grad), *parts)
    )
    return [next(gradients) if is_needed else None for is_needed in needs_grad]


def compute_values(
    arguments: SolveArguments, saved: SavedState, directions: Sequence[Direction] = ()
) -> Tensor:
    """Compute a solve's values, or their derivative along ``directions``, from its saved state."""
    shape = layout.value_shape(arguments.get_solver(needs_blur=False), arguments.detach_batch())
    zeros = torch.zeros(shape, dtype=arguments.dtype, device=arguments.points.device)
    needs_grad = (False,) * INPUT_COUNT + (True,)
    values = compute_derivative(arguments, saved, zeros, directions, needs_grad)[-1]
    return zeros if values is None else values


def _save_arguments(ctx: Any, flat: Sequence[Any]) -> None:
    tensors = [value if isinstance(value, Tensor) else None for value in flat]
    ctx.constants = [None if isinstance(value, Tensor) else value for value in flat]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


def _load_arguments(ctx: Any) -> tuple[Any, ...]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return tuple(constant if tensor is None else tensor for tensor, constant in pairs)


@dataclass
class _Shape:
    """Wraps a shape, which ``torch.func`` would otherwise flatten into several arguments."""

    sizes: Sequence[int]


class _Sum(torch.autograd.Function):
    """Add tensors and broadcast them to a shape.

    Inside a ``jvp``, torch hides plain operations from any outer forward mode, but not functions.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(shape: _Shape, *terms: Tensor) -> Tensor:
        return sum(terms[1:], terms[0]).expand(shape.sizes).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.shape, ctx.shapes = inputs[0], [term.shape for term in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(grad_output.sum_to_size(shape) for shape in ctx.shapes)

    @staticmethod
    def jvp(ctx: Any, _: Any, *tangents: Tensor) -> Tensor:
        return _Sum.apply(ctx.shape, *tangents)


def _broadcast_tangents(arguments: SolveArguments, tangents: Direction) -> list[Tensor | None]:
    """Broadcast the inputs' tangents to the shapes that directions have."""
    pairs = zip(tangents, layout.input_shapes(arguments.detach_batch()), strict=True)
    return [
        None if tangent is None else _Sum.apply(_Shape(shape), tangent) for tangent, shape in pairs
    ]


def _sum_over_rows(arguments: SolveArguments, gradients: Direction) -> list[Tensor | None]:
    """Reduce the gradients of inputs that the rows share."""
    pairs = zip(arguments.get_inputs(), gradients, strict=True)
    return [None if gradient is None else gradient.sum_to_size(x.shape) for x, gradient in pairs]


class _Solve(torch.autograd.Function):
    """Takes the flat arguments and ``save``, as the operator does."""

    @staticmethod
    def forward(*flat: Any) -> tuple[Tensor, ...]:
        return operators.call_solve(*flat)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save_arguments(ctx, (*inputs[:-1], *operators.unflatten_output(output).saved))
        ctx.mark_non_differentiable(*output[1:])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        arguments, saved = SolveArguments.unflatten(_load_arguments(ctx))
        needs_grad = *ctx.needs_input_grad[:INPUT_COUNT], False
        gradients = compute_derivative(arguments, SavedState(*saved), grad_output, [], needs_grad)
        constant_count = len(ctx.needs_input_grad) - INPUT_COUNT
        return *_sum_over_rows(arguments, gradients[:-1]), *[None] * constant_count

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments, saved = SolveArguments.unflatten(_load_arguments(ctx))
        direction = *_broadcast_tangents(arguments, tangents[:INPUT_COUNT]), None
        tangent = compute_values(arguments, SavedState(*saved), [direction])
        return tangent, None, None, None, None, None

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *flat: Any) -> tuple[Any, int]:
        return vmap.run_batched(solve, info.batch_size, dims, flat), 0


def _parse_derivative_arguments(
    flat: Sequence[Any],
) -> tuple[SolveArguments, SavedState, Any, Any, list[Direction]]:
    """Group the arguments of :func:`compute_derivative`, or autograd's values for each of them."""
    arguments, remainder = SolveArguments.unflatten(tuple(flat))
    saved_target, saved_reference, grad_output, needs_grad, *parts = remainder
    directions: list[Direction] = [
        parts[start : start + VARIABLE_COUNT] for start in range(0, len(parts), VARIABLE_COUNT)
    ]
    return arguments, SavedState(saved_target, saved_reference), grad_output, needs_grad, directions


class _Derivative(torch.autograd.Function):
    """Takes the flat arguments, saved state, ``grad_output``, ``needs_grad`` and directions."""

    @staticmethod
    def forward(*flat: Any) -> tuple[Tensor, ...]:
        arguments, saved, grad_output, needs_grad, directions = _parse_derivative_arguments(flat)
        if directions or needs_grad[-1]:
            compute = higher_order.compute_derivative
            if torch.compiler.is_compiling():  # it has fallen back to eager mode: stop tracing
                compute = torch.compiler.disable(compute)
            gradients: Any = compute(arguments, saved, grad_output, directions, needs_grad)
        else:
            gradients = operators.call_compute_vjp(arguments, saved, grad_output, needs_grad[:-1])
        return tuple(compress(gradients, needs_grad))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save_arguments(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *grad_results: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments, saved, grad_output, needs_grad, directions = _parse_derivative_arguments(
            _load_arguments(ctx)
        )
        argument_needs, _, grad_output_needs, _, direction_needs = _parse_derivative_arguments(
            ctx.needs_input_grad
        )
        differentiate = partial(compute_derivative, arguments, saved, grad_output)
        parts = iter(grad_results)
        new_direction = [next(parts) if is_needed else None for is_needed in needs_grad]
        variable_needs: Any = *argument_needs.get_inputs(), grad_output_needs
        *grad_inputs, grad_grad_output = differentiate([*directions, new_direction], variable_needs)
        grad_directions = []
        for index, needs in enumerate(direction_needs):
            replaced = [*directions[:index], new_direction, *directions[index + 1 :]]
            grad_directions += differentiate(replaced, needs)  # type: ignore[arg-type]
        constants = [None] * (len(arguments.flatten()) - INPUT_COUNT + len(saved))
        grad_arguments = *_sum_over_rows(arguments, grad_inputs), *constants
        return *grad_arguments, grad_grad_output, None, *grad_directions

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments, saved, grad_output, needs_grad, directions = _parse_derivative_arguments(
            _load_arguments(ctx)
        )
        argument_tangents, _, grad_output_tangent, _, direction_tangents = (
            _parse_derivative_arguments(tangents)
        )
        input_tangents = _broadcast_tangents(arguments, argument_tangents.get_inputs())
        variants = [[*directions, (*input_tangents, grad_output_tangent)]]
        for index, tangent in enumerate(direction_tangents):
            variants.append([*directions[:index], tangent, *directions[index + 1 :]])
        results = [
            compute_derivative(arguments, saved, grad_output, variant, needs_grad)
            for variant in variants
        ]
        terms_by_output = (
            [term for term in terms if term is not None]
            for terms in compress(zip(*results, strict=True), needs_grad)
        )
        return tuple(
            _Sum.apply(_Shape(terms[0].shape), *terms) if terms else None
            for terms in terms_by_output
        )

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *flat: Any) -> tuple[Any, int]:
        return vmap.run_batched(_Derivative.apply, info.batch_size, dims, flat), 0


def _solve_exported(*flat: Any) -> tuple[Tensor, ...]:
    """Solve for an exported program. ``torch.func`` cannot transform this inside an operator."""
    if any(torch.func.debug_unwrap(x) is not x for x in flat[:INPUT_COUNT]):
        raise RuntimeError("torch.func cannot differentiate an exported transport: use the module.")
    return solve(*flat[:-1], True)


def _reject_tangents(backward_only_kernel: Any, keys: Any, *flat: Any) -> Any:
    """Raise for tangents, which torch would silently drop from the bare operator."""
    if any(forward_ad.unpack_dual(x).tangent is not None for x in flat[:INPUT_COUNT]):
        raise RuntimeError("A decomposed transport has no forward mode: use the module.")
    return backward_only_kernel.call_boxed(keys, *flat)


library.define(f"solve_exported{SOLVE_SIGNATURE}")
library.impl("solve_exported", _solve_exported, "CompositeImplicitAutograd")

# A decomposed program calls the bare operators.
for _name in ("torch_lot::solve_transport", "torch_lot::solve_transport_async"):
    torch.library.register_autograd(
        _name, _Solve.backward, setup_context=_Solve.setup_context, lib=library
    )
    _kernel = partial(_reject_tangents, torch.library.get_kernel(_name, "AutogradCPU"))
    for _key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(_name, _kernel, _key, with_keyset=True)
