"""Run the CUDA kernels on CPU tensors in Triton's interpreter, and check their memory accesses.

``TRITON_INTERPRET=1`` must be set before Triton is imported.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch
from warnings import catch_warnings, simplefilter

import numpy as np
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from experiments.emulation.memory import MemoryAccessError, MemoryChecker
from torch_lot.kernels.cuda import launch
from torch_lot.kernels.cuda.arguments import get_tiling
from torch_lot.kernels.cuda.tiling import Launch, round_up
from torch_lot.ops.registry import FUSED_KERNELS

BFLOAT16_DROPPED_BITS, TF32X3_DROPPED_BITS = 16, 3  # of float32's mantissa

_builder = interpreter.interpreter_builder


def _round_mantissa(values: np.ndarray, dropped_bits: int) -> np.ndarray:
    bits = values.view(np.uint32) + np.uint32(1 << dropped_bits - 1)
    rounded = (bits >> dropped_bits << dropped_bits).view(np.float32)
    return np.where(np.isnan(values), np.float32("nan"), rounded)


def _widen_bfloat16(handle: Any) -> Any:
    """The interpreter holds bfloat16 as uint16, and computes with it as an integer."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    values = (handle.data.astype(np.uint32) << 16).view(np.float32)
    return interpreter.TensorHandle(values, tl.float32)


def _list_corrections() -> list[Any]:
    """Return patches that make the interpreter agree with the compiler, and run faster."""
    binary_op, cast, convert = _builder.binary_op, _builder.cast_impl, interpreter._implicit_cvt
    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    to_tensor, dot = interpreter.interpreter_semantic.to_tensor, _builder.create_dot
    find_dtype, numpy_dtypes = interpreter._get_np_dtype, {}

    def run_binary_op(*operands: Any) -> Any:
        result = binary_op(*operands)
        result.dtype = tl.int1 if result.data.dtype == bool else result.dtype
        return result

    def cast_through_float32(source: Any, dtype: Any) -> Any:
        if dtype.scalar == tl.bfloat16:
            values = _round_mantissa(source.data.astype(np.float32), BFLOAT16_DROPPED_BITS)
            bits = (values.view(np.uint32) >> 16).astype(np.uint16)
            return interpreter.TensorHandle(bits, tl.bfloat16)
        return cast(_widen_bfloat16(source), dtype)

    def multiply_as_tensor_cores(left: Any, right: Any, accumulator: Any, *options: Any) -> Any:
        """A float32 product is three TF32 products, which keep 21 bits of each operand."""
        operands = [_widen_bfloat16(operand) for operand in (left, right)]
        if left.dtype.scalar == tl.float32:
            rounded = (_round_mantissa(x.data, TF32X3_DROPPED_BITS) for x in operands)
            operands = [interpreter.TensorHandle(values, tl.float32) for values in rounded]
        return dot(*operands, accumulator, *options)

    def convert_argument(value: Any) -> Any:
        if isinstance(value, bool):
            return tl.tensor(interpreter.TensorHandle(np.array([value]), tl.int1), tl.int1)
        return convert(value)

    def convert_to_tensor(value: Any, *rest: Any, **options: Any) -> Any:
        """Arithmetic with a constexpr on the left wraps its result, even a tensor."""
        return to_tensor(getattr(value, "value", value), *rest, **options)

    def get_numpy_dtype(dtype: Any) -> np.dtype:
        name = dtype.scalar.name
        return numpy_dtypes.get(name) or numpy_dtypes.setdefault(name, find_dtype(dtype))

    def patch_tensor_class(tensor_class: type, *scope: Any) -> None:
        patch_tensor(tensor_class, *scope)
        tensor_class.__index__ = lambda tensor: int(tensor.handle.data.item())

    def patch_both_modules(_: Any) -> Any:
        """Patch once for a launch, in place of once for each call of a device function."""
        return patch_language(type("Function", (), {"__globals__": {"tl": tl, "core": tl.core}}))

    return [
        patch.object(_builder, "binary_op", run_binary_op),
        patch.object(_builder, "create_maxnumf", lambda x, y: run_binary_op(x, y, np.fmax)),
        patch.object(_builder, "create_minnumf", lambda x, y: run_binary_op(x, y, np.fmin)),
        patch.object(_builder, "cast_impl", cast_through_float32),
        patch.object(interpreter.interpreter_semantic, "to_tensor", convert_to_tensor),
        patch.object(_builder, "create_dot", multiply_as_tensor_cores),
        patch.object(interpreter, "_implicit_cvt", convert_argument),
        patch.object(interpreter, "_patch_lang_tensor", patch_tensor_class),
        patch.object(interpreter, "_patch_lang", patch_both_modules),
        patch.object(
            interpreter.InterpretedFunction,
            "__call__",
            lambda function, *args, **kwargs: function.rewrite()(*args, **kwargs),
        ),
        patch.object(interpreter, "_get_np_dtype", get_numpy_dtype),
        patch.object(_builder, "options", replace(_builder.options, sanitize_overflow=False)),
        # The tensors are in host memory already, even those of the emulated device.
        patch.object(interpreter.GridExecutor, "_init_args_hst", lambda _, *values: values),
        patch.object(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None),
    ]


@contextmanager
def check_memory_accesses(checker: MemoryChecker) -> Iterator[None]:
    """Pass each load and store of the interpreter to ``checker``."""
    load, store = _builder.create_masked_load, _builder.create_masked_store

    def load_checked(pointers: Any, mask: Any, *rest: Any) -> Any:
        checker.record_load(pointers.data[mask.data.astype(bool)])
        return load(pointers, mask, *rest)

    def store_checked(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        program = int(np.ravel_multi_index(_builder.grid_idx, _builder.grid_dim))
        checker.record_store(pointers.data[mask.data.astype(bool)], program)
        return store(pointers, value, mask, *rest)

    with (
        patch.object(_builder, "create_masked_load", load_checked),
        patch.object(_builder, "create_masked_store", store_checked),
    ):
        try:
            yield
        except interpreter.InterpreterError as error:
            if isinstance(error.__cause__, MemoryAccessError):
                raise error.__cause__ from None
            raise


def _enlarge_tiles(planned: Launch, point_count: int, dim: int) -> Launch:
    """The interpreter's time follows the number of tiles, not their size."""
    sizes = {name: size.value for name, size in vars(planned.tiling).items()}
    row_count = round_up(point_count, 16, 1024)
    sizes |= dict.fromkeys(("rows", "scan_rows", "solve_rows"), row_count)
    if sizes["columns"] >= 16:  # narrower chunks select the code for vector products
        sizes |= {"columns": round_up(dim, 16), "chunk_count": 1}
    return planned._replace(tiling=get_tiling(**sizes))


@contextmanager
def interpret_launches(enlarges_tiles: bool = True) -> Iterator[list[Launch]]:
    """Check every launch of ours, and yield the list that they are appended to.

    Args:
        enlarges_tiles: Whether a tile has every column and up to 1,024 points, unlike on a GPU.
    """
    launches: list[Launch] = []
    launch_kernel = launch.launch_kernel

    def launch_checked(planned: Launch, arguments: dict[str, Any], specialization: Any) -> None:
        launches.append(planned)
        if enlarges_tiles:
            planned = _enlarge_tiles(planned, arguments["point_count"], arguments["dim"])
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        checker = MemoryChecker(planned.kernel.fn.__name__, tensors)
        with check_memory_accesses(checker), np.errstate(all="ignore"), catch_warnings():
            simplefilter("ignore", RuntimeWarning)  # NumPy's, for the NaN of an invalid row
            launch_kernel(planned, arguments, specialization)

    with ExitStack() as stack:
        for correction in _list_corrections():
            stack.enter_context(correction)
        stack.enter_context(patch.object(launch, "launch_kernel", launch_checked))
        yield launches


@contextmanager
def interpret_cpu_solves(enlarges_tiles: bool = True) -> Iterator[list[Launch]]:
    """As :func:`interpret_launches`, and route entropic solves of CPU tensors to the kernels."""
    entries = {("entropic", "cpu"): FUSED_KERNELS["entropic", "cuda"]}
    with patch.dict(FUSED_KERNELS, entries), interpret_launches(enlarges_tiles) as launches:
        yield launches
