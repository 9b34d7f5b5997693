"""The parts that kernels are made of.

They cannot be called from Python, and no index in them may be negative.

Numba would optimise each one and make machine code of it, along with all that it calls, and then
do the same again in its caller. Here that is left to the entry point, which halves the wait.
"""

from types import SimpleNamespace
from typing import Any

from numba import njit, types
from numba.core import ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typed_passes import NopythonRewrites


class _ForLinking(JITCodeLibrary):
    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _unsigned(index: Any) -> Any:
    if isinstance(index, types.BaseTuple):
        return types.Tuple([_unsigned(each) for each in index])
    return types.uintp if isinstance(index, types.Integer) else index


@register_pass(mutates_CFG=False, analysis_only=False)
class _NoNegativeIndices(FunctionPass):
    """The test for one would be a third of the instructions in many an inner loop."""

    _name = "torch_lot_no_negative_indices"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for node, call in [*state.calltypes.items()]:
            indexing = isinstance(node, ir.SetItem) or getattr(node, "op", "") == "getitem"
            if indexing and isinstance(call.args[0], types.Array):
                array, index, *value = call.args
                del state.calltypes[node]
                state.calltypes[node] = call.return_type(array, _unsigned(index), *value)
        return True


class _PartCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, _: Any, *rest: Any) -> None:
        super().__init__(typing, target, _ForLinking(target.codegen(), "part"), *rest)

    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_NoNegativeIndices, NopythonRewrites)
        passes.finalize()
        return [passes]


# Their arrays come from a heap that outlives them, so no references need be counted.
_PART = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": _PartCompiler,
}
step = njit(forceinline=True, **_PART)
separate_step = njit(**_PART)  # for a long one that a kernel takes in several places
summing_step = njit(fastmath={"reassoc"}, **_PART)  # LLVM vectorises a sum only if it may reorder
