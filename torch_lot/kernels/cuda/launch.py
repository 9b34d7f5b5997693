"""Launch kernels with the arguments that they name.

Triton's own lookup of a compiled kernel takes longer than most of our kernels run, and repeats for
each launch. Here the arguments are described once for a pass, and that description is the key.
"""

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

from .tiling import Launch

_compiled_kernels: dict[Hashable, Any] = {}


def describe_specialization(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """Return every property of the arguments that Triton compiles a separate kernel for."""
    description: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int:
            description.append((value == 1, value % 16 == 0, value < 2**31))
        elif isinstance(value, tuple):
            description.append(describe_specialization(value))
        elif kind is not bool and isinstance(value, Tensor):
            description.append((value.dtype, value.data_ptr() % 16 == 0))
        else:
            description.append(kind)
    return tuple(description)


def _list_values(launch: Launch, arguments: dict[str, Any]) -> list[Any]:
    return [*map(arguments.__getitem__, launch.kernel.arg_names[:-1]), launch.tiling]


def _run_with_lookup(launch: Launch, arguments: dict[str, Any], only_compiles: bool) -> Any:
    return launch.kernel.run(
        *_list_values(launch, arguments),
        grid=launch.grid,
        warmup=only_compiles,
        num_warps=launch.warp_count,
        num_stages=launch.stage_count,
        enable_fp_fusion=launch.fuses_products,
    )


def compile_kernel(launch: Launch, arguments: dict[str, Any]) -> Any:
    """Return the compiled kernel that :func:`launch_kernel` would run."""
    return _run_with_lookup(launch, arguments, only_compiles=True)


def launch_kernel(launch: Launch, arguments: dict[str, Any], specialization: Hashable) -> None:
    """Enqueue one launch on the current device and stream.

    Args:
        launch: The kernel, whose last parameter is its tiling, and a grid of three axes.
        arguments: Its other arguments by name, and perhaps more.
        specialization: The device, and :func:`describe_specialization` of ``arguments``.
    """
    key = launch.kernel.fn, launch.tiling, launch.warp_count, launch.stage_count, specialization
    compiled = _compiled_kernels.get(key)
    if compiled is None:  # always so in the interpreter
        _compiled_kernels[key] = _run_with_lookup(launch, arguments, only_compiles=False)
    else:
        compiled[launch.grid](*_list_values(launch, arguments))
