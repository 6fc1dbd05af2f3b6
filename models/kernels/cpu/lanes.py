"""Sixteen float32 lanes as one value, which LLVM maps onto whatever vector registers the processor has."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FAST = ("reassoc", "contract", "nsz")


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = Lanes()
register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _instruction(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Any]:
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


def _address(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), _VECTOR.as_pointer())


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    return _instruction(_LANES(pointer, types.int64), lambda b, *at: b.load(_address(b, *at), align=4))


@intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    def emit(builder: Any, pointer: Any, index: Any, value: Any) -> Any:
        builder.store(value, _address(builder, pointer, index), align=4)
        return value

    return _instruction(_LANES(pointer, types.int64, _LANES), emit)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), value, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _instruction(_LANES(types.float32), emit)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(builder: Any, a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=_FAST), c, flags=_FAST)

    return _instruction(_LANES(_LANES, _LANES, _LANES), emit)


@intrinsic
def total(_: Any, value: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _VECTOR])
        reduce = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{LANES}f32")
        return builder.call(reduce, [ir.FloatType()(0), value], fastmath=_FAST)

    return _instruction(types.float32(_LANES), emit)


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Start fetching what `load` will want. Any address is safe."""

    def emit(builder: Any, pointer: Any, index: Any) -> Any:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(
            fetch, [builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t), word(0), word(3), word(1)]
        )
        return index

    return _instruction(types.int64(pointer, types.int64), emit)
