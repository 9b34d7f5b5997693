"""The operators that programs exported by format 2 call, as wrappers of the current ones.

Such programs also call ``torch_lot::spacing``, which has not changed.
"""

from functools import partial
from typing import Any

from torch import Tensor, ops

from ..ops.operators import HOST_SYNC_TAGS, library

SHARED_ARGUMENTS = (
    "Tensor points, Tensor weights, Tensor reference_points, Tensor reference_weights, "
    "Tensor blur, Tensor? offsets, Tensor? reference_offsets, bool paired, str method, "
    "float parameter, ScalarType dtype, str backend, int channels, float tol, int max_iter, "
    "str on_empty"
)
SHARED_ARGUMENT_COUNT = SHARED_ARGUMENTS.count(",") + 1
RESULTS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
VJP_ARGUMENTS = "Tensor target_memo, Tensor reference_memo, Tensor slope, bool[] wanted"

# Each stored name's last arguments, its tags and the current operator.
STORED_OPERATORS = {
    "solve": ("bool keep", HOST_SYNC_TAGS, "solve_transport"),
    "exported": ("bool keep", (), "solve_exported"),
    "pull_back": (VJP_ARGUMENTS, HOST_SYNC_TAGS, "compute_vjp"),
}


def _call_current_operator(name: str, *flat: Any) -> tuple[Tensor, ...]:
    """Insert ``propagate_nan`` and ``check_status``, and drop a solve's status."""
    shared, remainder = flat[:SHARED_ARGUMENT_COUNT], flat[SHARED_ARGUMENT_COUNT:]
    return tuple(getattr(ops.torch_lot, name)(*shared, False, True, *remainder)[:5])


def register_operators() -> None:
    """Define the stored operators with their stored schemas."""
    for name, (last_arguments, tags, current_name) in STORED_OPERATORS.items():
        library.define(f"{name}({SHARED_ARGUMENTS}, {last_arguments}) -> {RESULTS}", tags=tags)
        library.impl(
            name, partial(_call_current_operator, current_name), "CompositeImplicitAutograd"
        )
