"""Scratch arrays for kernels, and moving blocks between them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import populate_array

from .lanes import LANES, address, converted, pick
from .steps import step

SQUARE = 8  # the side of a block that is transposed in registers
LINE = 64  # bytes
_POINTER = cgutils.voidptr_t
_MALLOC = ir.FunctionType(_POINTER, [cgutils.intp_t])
_FREE = ir.FunctionType(ir.VoidType(), [_POINTER])


class Heap(types.Type):
    """The Numba type of one thread's allocations: a list, each of which points to the last."""


HEAP = Heap("heap")


@register_model(Heap)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Heap) -> None:
        super().__init__(manager, kind, _POINTER.as_pointer())


@contextmanager
def new_heap(builder: Any) -> Iterator[Any]:
    """Emit a heap, and at the end the code that frees all its arrays."""
    heap = cgutils.alloca_once_value(builder, _POINTER(None))
    yield heap
    free = cgutils.get_or_insert_function(builder.module, _FREE, "free")
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    last = builder.load(heap)
    builder.cbranch(cgutils.is_null(builder, last), done, body)
    builder.position_at_end(body)
    builder.store(builder.load(builder.bitcast(last, heap.type)), heap)
    builder.call(free, [last])
    builder.branch(test)
    builder.position_at_end(done)


def _allocate(context: Any, builder: Any, kind: Any, heap: Any, lengths: list[Any]) -> Any:
    element, number = context.get_data_type(kind.dtype), cgutils.intp_t
    sizes = [number(context.get_abi_sizeof(element))]
    for length in reversed(lengths):
        sizes.insert(0, builder.mul(sizes[0], length))
    malloc = cgutils.get_or_insert_function(builder.module, _MALLOC, "malloc")
    memory = builder.call(malloc, [builder.add(sizes[0], number(LINE))])
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, memory)):
        context.call_conv.return_exc(builder)
    builder.store(builder.load(heap), builder.bitcast(memory, heap.type))
    builder.store(memory, heap)
    start = builder.add(builder.ptrtoint(memory, number), number(LINE))
    data = builder.inttoptr(builder.and_(start, number(-LINE)), element.as_pointer())
    array = context.make_array(kind)(context, builder)
    return populate_array(array, data, lengths, sizes[1:], sizes[-1], None)._getvalue()


@intrinsic
def blank(_: Any, heap: Any, dtype: Any, shape: Any) -> Any:
    """An uninitialised array that starts on a cache line, so that no load straddles two."""
    kind = types.Array(dtype.dtype, len(shape), "C")

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return _allocate(context, builder, kind, given[0], cgutils.unpack_tuple(builder, given[2]))

    return kind(heap, dtype, types.UniTuple(types.intp, len(shape))), emit


@intrinsic
def tile_array(_: Any, heap: Any, dtype: Any, tiles: Any, lines: Any) -> Any:
    """Blank ``(tiles, lines or one more, LANES)``: an odd number spreads over a cache's sets."""
    kind, number = types.Array(dtype.dtype, 3, "C"), cgutils.intp_t

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        lengths = [given[2], builder.or_(given[3], number(1)), number(LANES)]
        return _allocate(context, builder, kind, given[0], lengths)

    return kind(heap, dtype, types.intp, types.intp), emit


@intrinsic
def clear(_: Any, array: Any) -> Any:
    """Fill a contiguous array with zeros."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        given = context.make_array(array)(context, builder, arguments[0])
        cgutils.memset(builder, given.data, builder.mul(given.nitems, given.itemsize), 0)

    return (types.void(array), emit) if array.layout == "C" else None


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Swap the off-diagonal quarters of blocks of side 2, then 4, then 8."""
    for run in (1, 2, 4):
        low = [i + (SQUARE - run) * bool(i & run) for i in range(SQUARE)]
        for r in (r for r in range(SQUARE) if not r & run):
            both = rows[r], rows[r + run]
            rows[r] = pick(builder, *both, low)
            rows[r + run] = pick(builder, *both, [i + run for i in low])
    return rows


def _mover(inwards: bool) -> Any:
    @intrinsic
    def move(_: Any, rows: Any, places: Any, k: Any, tile: Any, lane: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
            in_rows, in_tile = [], []
            for r in map(cgutils.intp_t, range(SQUARE)):
                own = [builder.add(given[4], r)]
                place = address(context, builder, places, given[1], own, 1)
                row = builder.extract_element(builder.load(place), ir.IntType(32)(0))
                in_rows.append(address(context, builder, rows, given[0], [row, given[2]], SQUARE))
                index = [builder.add(given[2], r), given[4]]
                in_tile.append(address(context, builder, tile, given[3], index, SQUARE))
            sources, targets = (in_rows, in_tile) if inwards else (in_tile, in_rows)
            values = _transposed(builder, [builder.load(each, align=4) for each in sources])
            for value, target in reversed([*zip(values, targets, strict=True)]):
                builder.store(converted(builder, value, target.type.pointee), target, align=4)

        return types.void(rows, places, types.intp, tile, types.intp), emit

    return move


# These pair `rows[places[lane + r], k + c]` with `tile[k + c, lane + r]`, for a square of r and c.
# The last row is written first, so that where places repeat, the first one's values stand.
square_to_tile, square_from_tile = _mover(inwards=True), _mover(inwards=False)


@step
def runs(count: int, length: int) -> int:
    """How many runs of ``length`` it takes to hold ``count``."""
    return (count + length - 1) // length
