"""The exponential, the logarithm, the square root and the floor of lanes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...measures.numerics import BITS, FLUSH
from .lanes import FLAGS, LANES


def _constant(like: Any, number: float) -> Any:
    return like.type([number] * LANES)


def _series(builder: Any, function: Callable[[Any], Any], degree: int, value: Any) -> Any:
    """A polynomial that follows a function on [-0.5, 0.5], summed in pairs, which wait less."""
    fit = np.polynomial.Chebyshev.interpolate(function, degree, domain=[-0.5, 0.5])
    terms = [_constant(value, float(x)) for x in fit.convert(kind=np.polynomial.Polynomial).coef]
    while len(terms) > 1:
        highs = [builder.fmul(each, value, flags=FLAGS) for each in terms[1::2]]
        pairs = [builder.fadd(*each, flags=FLAGS) for each in zip(terms[::2], highs, strict=False)]
        terms, value = pairs + terms[2 * len(pairs) :], builder.fmul(value, value)
    return terms[0]


def _bits(builder: Any, value: Any, dtype: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(ir.IntType(dtype.bitwidth), LANES))


@intrinsic
def exp2(_: Any, value: Any) -> Any:
    """``2 ** value`` as exactly as a score is known, flushed to zero far above the denormals."""
    single = value.dtype == types.float32
    mantissa, degree, lowest = (23, 4, -FLUSH) if single else (52, 11, -2 * FLUSH)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = arguments[0]
        # Adding 1.5 * 2^mantissa rounds to a whole number and leaves it in the low bits.
        rounder = _constant(given, 1.5 * 2.0**mantissa)
        whole = builder.fadd(given, rounder, flags=FLAGS)
        fraction = builder.fsub(given, builder.fsub(whole, rounder), flags=FLAGS)
        series = _bits(builder, _series(builder, np.exp2, degree, fraction), value.dtype)
        exponent = builder.shl(_bits(builder, whole, value.dtype), _constant(series, mantissa))
        result = builder.bitcast(builder.add(series, exponent), given.type)
        kept = builder.fcmp_ordered(">", given, _constant(given, lowest * BITS))
        return builder.select(kept, result, _constant(given, 0.0))

    return value(value), emit


@intrinsic
def power_of_two(_: Any, value: Any) -> Any:
    """``2 ** value`` for whole numbers from -126 to 0, by moving their bits into the exponent."""
    mantissa, bias = (23, 127) if value.dtype == types.float32 else (52, 1023)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = arguments[0]
        low = _bits(
            builder, builder.fadd(given, _constant(given, 2.0**mantissa + bias)), value.dtype
        )
        return builder.bitcast(builder.shl(low, _constant(low, mantissa)), given.type)

    return value(value), emit


@intrinsic
def log(_: Any, value: Any) -> Any:
    """The logarithm, to a few times the rounding of 1. At zero it is large, but finite."""
    mantissa, degree, bias = (23, 7, 127) if value.dtype == types.float32 else (52, 18, 1023)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = arguments[0]
        bits = _bits(builder, given, value.dtype)
        exponent = builder.ashr(bits, _constant(bits, mantissa))
        exponent = builder.sub(exponent, _constant(bits, bias))
        rest = builder.sub(bits, builder.shl(exponent, _constant(bits, mantissa)))  # in [1, 2)
        offset = builder.fsub(builder.bitcast(rest, given.type), _constant(given, 1.5))
        series = _series(builder, lambda x: np.log(1.5 + x), degree, offset)
        whole = builder.sitofp(exponent, given.type)
        whole = builder.fmul(whole, _constant(given, math.log(2)), flags=FLAGS)
        return builder.fadd(whole, series, flags=FLAGS)

    return value(value), emit


def _llvm(operation: str) -> Any:
    """Make a function of one of LLVM's own."""

    @intrinsic
    def function(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind, name = arguments[0].type, f"llvm.{operation}.v{LANES}f{value.dtype.bitwidth}"
            own = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(kind, [kind]), name
            )
            return builder.call(own, arguments)

        return value(value), emit

    return function


sqrt, floor = _llvm("sqrt"), _llvm("floor")
