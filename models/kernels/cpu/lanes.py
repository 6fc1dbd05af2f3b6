"""Sixteen float32 lanes as one value, which LLVM maps onto whatever vector registers the processor has."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_WORD = ir.IntType(32)
_FAST = ("reassoc", "contract", "nsz")


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = Lanes()
register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def emit_call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **options)


def emit_load(builder: Any, pointer: Any, index: Any, kind: Any = _VECTOR) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [index]), value.type.as_pointer()), align=1)


def emit_splat(builder: Any, value: Any, kind: Any = _VECTOR) -> Any:
    first = builder.insert_element(kind(None), value, _WORD(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_WORD, kind.count)(None))


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=_FAST), c, flags=_FAST)


def emit_prefetch(builder: Any, pointer: Any, index: Any) -> None:
    """Any address is safe."""
    address = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
    for_reading, second_level, as_data = _WORD(0), _WORD(2), _WORD(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, second_level, as_data)


def _emit_larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_exp2(builder: Any, x: Any) -> Any:
    """A whole power, times a series in what remains."""
    real = x.type
    integer = ir.VectorType(_WORD, LANES) if real == _VECTOR else _WORD
    x = _emit_larger(builder, real(-60.0), x)  # Denormals are slow, and this is as good as zero.
    x = builder.select(builder.fcmp_ordered("<", real(126.0), x), real(126.0), x)
    power = emit_call(builder, f"llvm.rint.{f'v{LANES}' if real == _VECTOR else ''}f32", real, x)
    rest, series = builder.fsub(x, power), None
    for order in reversed(range(7)):
        term = real(math.log(2) ** order / math.factorial(order))
        series = term if series is None else emit_multiply_add(builder, series, rest, term)
    exponent = builder.shl(builder.add(builder.fptosi(power, integer), integer(127)), integer(23))
    return builder.fmul(series, builder.bitcast(exponent, real))


def _emit_reduce(builder: Any, operation: str, *arguments: Any) -> Any:
    return emit_call(builder, f"llvm.vector.reduce.{operation}.v{LANES}f32", ir.FloatType(), *arguments, fastmath=_FAST)


def instruction(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Any]:
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    """From `floats` or from `halves`."""
    if pointer.dtype == types.float32:
        return instruction(_LANES(pointer, types.int64), emit_load)
    stored = ir.VectorType(ir.HalfType(), LANES)
    return instruction(
        _LANES(pointer, types.int64), lambda b, base, at: b.fpext(emit_load(b, base, at, stored), _VECTOR)
    )


@intrinsic
def load_one(_: Any, pointer: Any, index: Any) -> Any:
    """From `halves`."""
    return instruction(
        types.float32(pointer, types.int64),
        lambda b, base, at: b.fpext(emit_load(b, base, at, ir.HalfType()), ir.FloatType()),
    )


@intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    return instruction(types.void(pointer, types.int64, _LANES), emit_store)


@intrinsic
def store_one(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """To `halves`."""
    return instruction(
        types.void(pointer, types.int64, types.float32),
        lambda b, base, at, x: emit_store(b, base, at, b.fptrunc(x, ir.HalfType())),
    )


@intrinsic
def store_truncated(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """To `int16s`, without the fractions. The lanes must be within that type's range."""

    def emit(builder: Any, base: Any, at: Any, lanes: Any) -> None:
        whole = builder.fptosi(lanes, ir.VectorType(_WORD, LANES))
        emit_store(builder, base, at, builder.trunc(whole, ir.VectorType(ir.IntType(16), LANES)))

    return instruction(types.void(pointer, types.int64, _LANES), emit)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return instruction(_LANES(types.float32), emit_splat)


@intrinsic
def add(_: Any, a: Any, b: Any) -> Any:
    return instruction(_LANES(_LANES, _LANES), lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return instruction(_LANES(_LANES, _LANES, _LANES), emit_multiply_add)


@intrinsic
def exp2(_: Any, x: Any) -> Any:
    """Of lanes, or of one float in a loop that is to vectorise. As exact as float32 allows."""
    kind = _LANES if x == _LANES else types.float32
    return instruction(kind(kind), _emit_exp2)


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    return instruction(types.void(pointer, types.int64), emit_prefetch)


@intrinsic
def total(_: Any, value: Any) -> Any:
    return instruction(types.float32(_LANES), lambda b, lanes: _emit_reduce(b, "fadd", ir.FloatType()(0), lanes))


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    return instruction(_LANES(_LANES, _LANES), _emit_larger)


@intrinsic
def lanes_above(_: Any, a: Any, b: Any) -> Any:
    """A bit for each lane in which `a` is the larger, with the first lane's lowest."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", a, b), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return instruction(types.int64(_LANES, _LANES), emit)


@intrinsic
def largest(_: Any, value: Any) -> Any:
    return instruction(types.float32(_LANES), lambda b, lanes: _emit_reduce(b, "fmax", lanes))
