"""Explicit SIMD for Numba: a value of ``LANES`` floats, with arithmetic, loads and stores.

Numba's automatic vectoriser cannot keep several accumulators in registers or vectorise ``exp``.
These values are LLVM vectors, which LLVM splits into whatever registers the processor has.
Arithmetic operators work on them, and a scalar operand is broadcast.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .steps import step

# Two registers of float32 to a value, so that four sums and their operands never spill.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 32 if "+avx512f" in _FEATURES else 16
FLAGS = ("contract",)  # a * b + c may become one instruction; nothing is reordered
_INT32 = ir.IntType(32)


class Lanes(types.Type):
    """The Numba type of ``LANES`` floats."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


def converted(builder: Any, value: Any, wanted: Any) -> Any:
    """An LLVM vector of floats, in the precision of another vector type."""
    if value.type == wanted:
        return value
    return (builder.fpext if wanted.element == ir.DoubleType() else builder.fptrunc)(value, wanted)


def _broadcast(context: Any, builder: Any, value: Any, given: Any, wanted: Lanes) -> Any:
    if isinstance(given, Lanes):
        return converted(builder, value, context.get_value_type(wanted))
    blank = ir.Constant(context.get_value_type(wanted), ir.Undefined)
    first = builder.insert_element(
        blank, context.cast(builder, value, given, wanted.dtype), _INT32(0)
    )
    return builder.shuffle_vector(first, blank, ir.VectorType(_INT32, LANES)(None))


def address(context: Any, builder: Any, kind: Any, array: Any, index: list[Any], count: int) -> Any:
    """Point to ``count`` values from ``array[index]`` on, all checked if bounds checks are on."""
    array, checked = context.make_array(kind)(context, builder, array), context.enable_boundscheck
    last = [*index[:-1], builder.add(index[-1], index[-1].type(count - 1))]
    for position in (last, index) if checked else (index,):
        pointer = cgutils.get_item_pointer(
            context, builder, kind, array, position, boundscheck=checked
        )
    vector = ir.VectorType(context.get_value_type(kind.dtype), count)
    return builder.bitcast(pointer, vector.as_pointer())


def _address(context: Any, builder: Any, signature: Any, arguments: Any, count: int = LANES) -> Any:
    """The same, for an intrinsic whose first arguments are an array and an index."""
    kind, index_kind = signature.args[:2]
    index = cgutils.unpack_tuple(builder, arguments[1]) if kind.ndim > 1 else [arguments[1]]
    kinds = index_kind if kind.ndim > 1 else [index_kind]
    index = [context.cast(builder, i, k, types.intp) for i, k in zip(index, kinds, strict=True)]
    return address(context, builder, kind, arguments[0], index, count)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Read the lanes that start at ``array[index]`` and run along its contiguous last axis."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return Lanes(array.dtype)(array, index), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write lanes, or a scalar to every lane, starting at ``array[index]``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = _broadcast(context, builder, arguments[2], value, Lanes(array.dtype))
        builder.store(lanes, _address(context, builder, signature, arguments), align=4)

    return types.void(array, index, value), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for the lanes that start at ``array[index]``, which will soon be loaded."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = builder.bitcast(_address(context, builder, signature, arguments), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[_INT32] * 3])
        ask = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, LANES * array.dtype.bitwidth // 8, 64):
            line = cgutils.pointer_add(builder, start, offset)
            builder.call(ask, [line, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, index), emit


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """Lanes that all hold ``value``, in the precision of the array ``like``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _broadcast(context, builder, arguments[1], value, signature.return_type)

    return Lanes(like.dtype)(like, value), emit


@intrinsic
def is_double(_: Any, like: Any) -> Any:
    """Whether an array holds float64, as a constant."""
    return types.boolean(like), lambda *_: ir.IntType(1)(like.dtype == types.float64)


@intrinsic
def numbered(_: Any, like: Any) -> Any:
    """Lanes that hold 0, 1, 2 and so on, in the precision of the array ``like``."""
    kind = Lanes(like.dtype)
    return kind(like), lambda context, *_: context.get_value_type(kind)([*map(float, range(LANES))])


def _lanewise(function: Any, combine: Callable[[Any, Any, Any], Any]) -> None:
    """Define a function of two operands, of which at least one is lanes."""

    @type_callable(function)
    def result(_: Any) -> Any:
        return lambda left, right: next((x for x in (left, right) if isinstance(x, Lanes)), None)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        both, kind = zip(arguments, signature.args, strict=True), signature.return_type
        return combine(builder, *(_broadcast(context, builder, *each, kind) for each in both))

    for kinds in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *kinds)(emit)


def pick(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """The given lanes of two vectors laid end to end."""
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def _fold(builder: Any, combine: Callable[[Any, Any, Any], Any], value: Any, count: int) -> Any:
    """Combine the halves of a vector until ``count`` lanes are left, always in the same order."""
    while (size := value.type.count) > count:
        halves = (range(size // 2), range(size // 2, size))
        value = combine(builder, *(pick(builder, value, value, half) for half in halves))
    return value


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Make a function that folds lanes into a scalar."""

    @intrinsic
    def function(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.extract_element(_fold(builder, combine, arguments[0], 1), _INT32(0))

        return value.dtype(value), emit

    return function


def _instruction(name: str) -> Callable[[Any, Any, Any], Any]:
    return lambda builder, left, right: getattr(builder, name)(left, right, flags=FLAGS)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _if_positive(builder: Any, test: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", test, test.type(None)), value, test.type(None))


def maximum(left: Any, right: Any) -> Any:
    """The larger in each lane."""


def if_positive(test: Any, value: Any) -> Any:
    """The value in the lanes where the test is above zero, and zero in the others."""


_lanewise(maximum, _larger)
_lanewise(if_positive, _if_positive)
for _name in ("add", "sub", "mul", "truediv"):
    for _spelling in (_name, f"i{_name}"):
        _lanewise(getattr(operator, _spelling), _instruction(f"f{_name[-3:]}"))
total = _reduction(_instruction("fadd"))
largest = _reduction(_larger)


@intrinsic
def if_above(_: Any, left: Any, right: Any, chosen: Any, other: Any) -> Any:
    """``chosen`` in the lanes where ``left > right``, and ``other`` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *given[:2]), *given[2:])

    return chosen(left, right, chosen, other), emit


def _four_totals(builder: Any, values: Any, dtype: Any) -> Any:
    """A vector of the totals of a tuple of four values, found all at once."""
    add, size = _instruction("fadd"), 256 // dtype.bitwidth * LANES // 16
    rest = [_fold(builder, add, value, size) for value in cgutils.unpack_tuple(builder, values)]
    for run in (1, 2):  # interleave neighbours in runs of one lane, then of two
        first = [i - i % (2 * run) + i % run + size * (i // run % 2) for i in range(size)]
        second = [i + run for i in first]
        rest = [
            add(builder, pick(builder, a, b, first), pick(builder, a, b, second))
            for a, b in zip(rest[::2], rest[1::2], strict=True)
        ]
    return _fold(builder, add, rest[0], 4)


def _totaller(adding: bool) -> Any:
    @intrinsic
    def function(_: Any, array: Any, index: Any, values: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            place = _address(context, builder, signature, arguments, 4)
            totals = _four_totals(builder, arguments[2], array.dtype)
            if adding:
                totals = builder.fadd(builder.load(place, align=4), totals)
            builder.store(totals, place, align=4)

        return types.void(array, index, values), emit

    return function


# These put the totals of four values in the four floats from `array[index]` on.
add_totals, store_totals = _totaller(adding=True), _totaller(adding=False)


@intrinsic
def positive_bits(_: Any, value: Any) -> Any:
    """An integer whose bit ``k`` says whether lane ``k`` is above zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        above = builder.fcmp_ordered(">", arguments[0], arguments[0].type(None))
        return builder.zext(builder.bitcast(above, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(value), emit


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit of a non-zero integer."""
    return bits(bits), lambda _, builder, __, given: builder.cttz(given[0], ir.IntType(1)(1))


@step
def magnitude(value: Any) -> Any:
    """The absolute value of each lane."""
    return maximum(value, 0.0 - value)
