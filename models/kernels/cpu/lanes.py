"""Sixteen float32 lanes as one value, which LLVM maps onto whatever vector registers the processor has."""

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
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _WORD, _WORD, _WORD])
    address = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
    for_reading, second_level, as_data = _WORD(0), _WORD(2), _WORD(1)
    fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(fetch, [address, for_reading, second_level, as_data])


def _emit_reduce(builder: Any, operation: str, *arguments: Any) -> Any:
    kind = ir.FunctionType(ir.FloatType(), [argument.type for argument in arguments])
    reduce = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.{operation}.v{LANES}f32")
    return builder.call(reduce, arguments, fastmath=_FAST)


def _instruction(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Any]:
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    return _instruction(_LANES(pointer, types.int64), emit_load)


@intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    return _instruction(types.void(pointer, types.int64, _LANES), emit_store)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _instruction(_LANES(types.float32), emit_splat)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _instruction(_LANES(_LANES, _LANES, _LANES), emit_multiply_add)


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    return _instruction(types.void(pointer, types.int64), emit_prefetch)


@intrinsic
def total(_: Any, value: Any) -> Any:
    return _instruction(types.float32(_LANES), lambda b, lanes: _emit_reduce(b, "fadd", ir.FloatType()(0), lanes))


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    return _instruction(_LANES(_LANES, _LANES), lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def largest(_: Any, value: Any) -> Any:
    return _instruction(types.float32(_LANES), lambda b, lanes: _emit_reduce(b, "fmax", lanes))
