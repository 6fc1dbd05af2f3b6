"""The inner loop of every matrix product here: a few rows times one panel, summed in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shardline.models.kernels.cpu.lanes import emit_load, emit_multiply_add, emit_prefetch, emit_splat, emit_store
from shardline.models.kernels.panels import PANEL, TILE_ROWS

_FLOATS = ir.VectorType(ir.FloatType(), PANEL)


def _tile_of(element: Any) -> Any:
    @intrinsic
    def tile(_: Any, rows: Any, depth: Any, x: Any, panel: Any, out: Any, ahead: Any) -> Any:
        """`x` and `out` are each an address and a row stride in floats. `ahead` is an address and the bytes that it
        moves on by at each step, from which the next panel is fetched while this one is multiplied."""

        def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
            rows, depth, x, panel, out, ahead = arguments
            pairs = [cgutils.unpack_tuple(builder, pair) for pair in (x, out, ahead)]
            for count in range(1, TILE_ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", rows, rows.type(count))):
                    _emit_tile(builder, element, count, depth, panel, *pairs)

        pair = types.UniTuple(types.int64, 2)
        return types.void(types.int64, types.int64, pair, types.int64, pair, pair), emit

    return tile


def _emit_tile(builder: Any, element: Any, rows: int, depth: Any, panel: Any, x: Any, out: Any, ahead: Any) -> None:
    def row_pointers(address: Any, stride: Any) -> list[Any]:
        first = builder.inttoptr(address, ir.FloatType().as_pointer())
        return [builder.gep(first, [builder.mul(stride, stride.type(row))]) for row in range(rows)]

    inputs, weights = row_pointers(*x), builder.inttoptr(panel, element.as_pointer())
    sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        emit_prefetch(builder, builder.inttoptr(ahead[0], cgutils.voidptr_t), builder.mul(loop.index, ahead[1]))
        columns = emit_load(builder, weights, builder.mul(loop.index, depth.type(PANEL)), ir.VectorType(element, PANEL))
        if element != ir.FloatType():
            columns = (builder.sitofp if isinstance(element, ir.IntType) else builder.fpext)(columns, _FLOATS)
        for row, total in zip(inputs, sums, strict=True):
            factor = emit_splat(builder, builder.load(builder.gep(row, [loop.index])), _FLOATS)
            builder.store(emit_multiply_add(builder, factor, columns, builder.load(total)), total)
    for row, total in zip(row_pointers(*out), sums, strict=True):
        emit_store(builder, row, depth.type(0), builder.load(total))


float32_tile = _tile_of(ir.FloatType())
float16_tile = _tile_of(ir.HalfType())
int8_tile = _tile_of(ir.IntType(8))
