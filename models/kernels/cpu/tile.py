"""The inner loop of every matrix product here: a few rows of integers times one panel, summed in registers.

A row begins with a header: the float32 scale that restores it, and the int32 that its sums start from.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shardline.models.kernels.cpu.jit import floats, from_bits, inlined, int8s, int16s, int32s
from shardline.models.kernels.cpu.lanes import (
    emit_call,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from shardline.models.kernels.panels import CAPABILITY, INPUT_NORM, PANEL, TILE_ROWS

ROW_HEADER = 64
"""Bytes: a whole cache line, so that the integers after it are aligned."""

_WIDTH = PANEL // 2
_SUMS, _FLOATS = ir.VectorType(ir.IntType(32), _WIDTH), ir.VectorType(ir.FloatType(), _WIDTH)
_WORDS = ir.VectorType(ir.IntType(16), 2 * _WIDTH)


@inlined
def to_words(source: int, count: int, row: int) -> None:
    """Round floats into a row of 16-bit integers."""
    x, words, squares = floats(source), int16s(row + ROW_HEADER), np.float32(0)
    for at in range(count):
        squares += x[at] * x[at]
    scale = floats(row)[0] = scale_for(squares)
    for at in range(count):
        words[at] = np.int16(rounded(x[at] / scale))


@inlined
def to_bytes(source: int, count: int, row: int) -> None:
    """Round floats into a row of 8-bit integers, for weights in which 128 stands for 0."""
    # Without their sign, floats order as their bits do, and a maximum of integers vectorises.
    most = total = np.int32(0)
    for at in range(count):
        most = max(most, np.int32(int32s(source)[at] & 0x7FFFFFFF))
    scale = floats(row)[0] = (from_bits(most) + np.float32(1e-30)) / np.float32(127)
    for at in range(count):
        value = rounded(floats(source)[at] / scale)
        int8s(row + ROW_HEADER)[at], total = np.int8(value), np.int32(total + value)
    int32s(row)[1] = -128 * total


@inlined
def scale_for(squares: Any) -> Any:
    return (np.sqrt(squares) + np.float32(1e-18)) / np.float32(INPUT_NORM)


@inlined
def rounded(x: Any) -> Any:
    return np.int32(np.rint(x))


@inlined
def blank_rows(count: int, row_bytes: int) -> Any:
    """Zeroed rows, their address and their stride. Keep the array for as long as the address is used."""
    stride = ROW_HEADER + -(-row_bytes // 64) * 64
    memory = np.zeros(count * stride + 64, np.uint8)
    return memory, -(-np.int64(memory.ctypes.data) // 64) * 64, stride


def _add_pairs(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    """LLVM makes one instruction of the two where the processor has VNNI."""
    name = "llvm.x86.avx512.pmaddw.d.512" if CAPABILITY == "AVX512" else "llvm.x86.avx2.pmadd.wd"
    weights = weights if weights.type == _WORDS else builder.sext(weights, _WORDS)
    return builder.add(sums, emit_call(builder, name, _SUMS, weights, builder.bitcast(x, _WORDS)))


def _add_fours(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    if not torch.cpu._is_vnni_supported():
        return sums  # Never run here, and LLVM would end the process over the instruction.
    return emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * _WIDTH}", _SUMS, sums, weights, x)


def _tile_of(weights: Any, add: Callable[..., Any]) -> Any:
    @intrinsic
    def tile(_: Any, rows: Any, steps: Any, x: Any, panel: Any, out: Any, ahead: Any) -> Any:
        """`x` and `out` are each an address and a stride in bytes. `panel` is the addresses of a header and of
        weights. `ahead` is an address and the bytes that it moves on by at each step, from which the next panel is
        fetched while this one is multiplied."""

        def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
            rows, steps, *pairs = arguments
            pairs = [cgutils.unpack_tuple(builder, pair) for pair in pairs]
            for count in range(1, TILE_ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", rows, rows.type(count))):
                    _emit_tile(builder, weights, add, count, steps, *pairs)

        pair = types.UniTuple(types.int64, 2)
        return types.void(types.int64, types.int64, pair, pair, pair, pair), emit

    return tile


def _emit_tile(
    builder: Any, kind: Any, add: Any, rows: int, steps: Any, x: Any, panel: Any, out: Any, ahead: Any
) -> None:
    number = steps.type

    def row_pointers(matrix: Any, element: Any) -> list[Any]:
        address, stride = matrix
        addresses = (builder.add(address, builder.mul(stride, number(row))) for row in range(rows))
        return [builder.inttoptr(each, element.as_pointer()) for each in addresses]

    def spread(row: Any, index: Any, vector: Any) -> Any:
        return emit_splat(builder, emit_load(builder, row, index, vector.element), vector)

    inputs, weights = row_pointers(x, _SUMS.element), builder.inttoptr(panel[1], kind.as_pointer())
    sums = [[cgutils.alloca_once_value(builder, spread(row, number(1), _SUMS)) for _ in range(2)] for row in inputs]
    with cgutils.for_range(builder, steps) as loop:
        fetched = builder.inttoptr(builder.add(ahead[0], builder.mul(loop.index, ahead[1])), cgutils.voidptr_t)
        for line in range(0, kind.count * kind.element.width // 4, 64):
            emit_prefetch(builder, fetched, number(line))
        first = builder.add(loop.index, loop.index)
        halves = [emit_load(builder, weights, builder.add(first, number(half)), kind) for half in range(2)]
        for row, totals in zip(inputs, sums, strict=True):
            group = spread(row, builder.add(loop.index, number(ROW_HEADER // 4)), _SUMS)
            for columns, total in zip(halves, totals, strict=True):
                builder.store(add(builder, builder.load(total), columns, group), total)

    header = builder.inttoptr(panel[0], _FLOATS.as_pointer())
    scales, bias = ([emit_load(builder, header, number(at + half), _FLOATS) for half in range(2)] for at in (0, 2))
    for row, totals, results in zip(inputs, sums, row_pointers(out, _FLOATS), strict=True):
        scale = spread(row, number(0), _FLOATS)
        for half, total in enumerate(totals):
            scaled = builder.fmul(builder.sitofp(builder.load(total), _FLOATS), scale)
            emit_store(builder, results, number(half), emit_multiply_add(builder, scaled, scales[half], bias[half]))


w16_x16_tile = _tile_of(_WORDS, _add_pairs)
w8_x16_tile = _tile_of(ir.VectorType(ir.IntType(8), 2 * _WIDTH), _add_pairs)
w8_x8_tile = _tile_of(_SUMS, _add_fours)
