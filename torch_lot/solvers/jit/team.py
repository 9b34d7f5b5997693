"""Run a kernel on several threads, none of which touches Python. See :mod:`.threads`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from .memory import HEAP, new_heap

_UNSIGNED = ir.IntType(32)
_TASK = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
_LAUNCHER = ir.FunctionType(
    ir.VoidType(), [_TASK.as_pointer(), cgutils.voidptr_t, _UNSIGNED, _UNSIGNED]
)


@intrinsic
def together(typing: Any, launcher: Any, threads: Any, function: Any, arguments: Any) -> Any:
    """Call ``function(heap, *arguments)`` on each thread; return whether it raised on any.

    ``launcher`` is the address of ``GOMP_parallel``, or 0 to use the calling thread alone.
    """
    call = function.get_call_type(typing, (HEAP, *arguments.types), {})

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        compiled = function.dispatcher.overloads[call.args]
        context.add_linking_libs([compiled.library])
        contents = cgutils.make_anonymous_struct(builder, [cgutils.false_byte, given[3]])
        shared = cgutils.alloca_once_value(builder, contents)

        task = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
        task.linkage = "internal"
        task.attributes.add("noinline")
        inside = ir.IRBuilder(task.append_basic_block())
        seen = inside.bitcast(task.args[0], shared.type)
        values = cgutils.unpack_tuple(inside, inside.load(cgutils.gep(inside, seen, 0, 1)))
        with new_heap(inside) as heap:
            values = [heap, *values]
            status, _ = context.call_internal_no_propagate(inside, compiled.fndesc, call, values)
        with inside.if_then(status.is_error):
            inside.store(cgutils.true_byte, cgutils.gep(inside, seen, 0, 0))
        inside.ret_void()

        launch = builder.inttoptr(given[0], _LAUNCHER.as_pointer())
        data, count = builder.bitcast(shared, cgutils.voidptr_t), builder.trunc(given[1], _UNSIGNED)
        with builder.if_else(cgutils.is_null(builder, launch)) as (alone, launched):
            with alone:
                builder.call(task, [data])
            with launched:
                builder.call(launch, [task, data, count, _UNSIGNED(0)])
        return cgutils.is_true(builder, builder.load(cgutils.gep(builder, shared, 0, 0)))

    return types.boolean(types.int64, types.int64, function, arguments), emit


class _Claims(types.SimpleIteratorType):
    """The Numba type of :func:`claims`."""


@register_model(_Claims)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Claims) -> None:
        super().__init__(manager, kind, ir.IntType(64).as_pointer())


@intrinsic
def claims(_: Any, cursor: Any) -> Any:
    """Iterate over the items that no other thread has taken. A cursor is the next, and the end."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(cursor)(context, builder, arguments[0]).data

    return _Claims("claims", types.int64)(cursor), emit


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _next_claim(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    item = builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "monotonic")
    end = builder.load(cgutils.gep(builder, arguments[0], 1))
    result.set_valid(builder.icmp_signed("<", item, end))
    result.yield_(item)
