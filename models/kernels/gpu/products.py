"""The matrix products that cuBLAS does not do alone: one token against a weight (GEMV), and several in fp8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.models.kernels.gpu.launch import dense_rows, power_of_two, tiles
from shardline.models.kernels.plain import products as plain

FP8_MAX = tl.constexpr(plain.FP8_MAX)
STREAMED_ROWS = 4
"""A program of `gemv` reads this many rows of the weight side by side, so each thread has as many loads in flight."""
VALUES_PER_LOAD = tl.constexpr(8)
"""The most 16-bit values that one load holds."""
STREAMED_COLUMNS = 1024
"""Of each row at a time: one load for each of a program's 128 threads."""


def gemv(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    out = x.new_empty(*x.shape[:-1], outputs)
    _gemv[(tiles(outputs, STREAMED_ROWS),)](
        x.contiguous(), weight, scales, bias, out, inputs, outputs, ROWS=STREAMED_ROWS, TILE=STREAMED_COLUMNS
    )
    return out


@triton.jit
def _gemv(x, weight, scales, bias, out, inputs, outputs, ROWS: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    # Rows past the last repeat it, which spares the loop a mask.
    source = weight + tl.minimum(row, outputs - 1).to(tl.int64)[:, None] * inputs
    # Each thread keeps its own sums until the end. Adding them up in the loop would make threads wait for one another.
    sums = tl.zeros([ROWS, TILE], tl.float32)
    for start in range(0, inputs, TILE):
        # A load could hold twice as many fp8 weights, but x would then reach their threads through shared memory.
        column = tl.max_contiguous(start + tl.arange(0, TILE), VALUES_PER_LOAD)[None, :]
        w = tl.load(source + column, column < inputs, 0.0, eviction_policy="evict_first")
        sums += w.to(tl.float32) * tl.load(x + column, column < inputs, 0.0).to(tl.float32)
    y = tl.sum(sums, 1)
    if scales is not None:
        y *= tl.load(scales + row, row < outputs, 0.0)
    if bias is not None:
        y += tl.load(bias + row, row < outputs, 0.0).to(tl.float32)
    tl.store(out + row, y, row < outputs)


def fp8_matmul(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    rows, row_scales = to_fp8(x.reshape(-1, x.shape[-1]))
    y = torch._scaled_mm(rows, weight.T, row_scales, scales.view(1, -1), bias, out_dtype=x.dtype, use_fast_accum=True)
    return y.view(*x.shape[:-1], len(weight))


def to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    rows = dense_rows(rows)
    count, width = rows.shape
    small = rows.new_empty(count, width, dtype=torch.float8_e4m3fn)
    scales = rows.new_empty(count, 1, dtype=torch.float32)
    padded = power_of_two(width)
    _to_fp8[(count,)](
        rows, small, scales, rows.stride(0), width, PADDED=padded, num_warps=min(16, max(1, padded // 512))
    )
    return small, scales


@triton.jit
def _to_fp8(x, small, scales, stride, width, PADDED: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    value = tl.load(x + row * stride + column, column < width, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(value)), 1e-12) / FP8_MAX
    tl.store(scales + row, scale)
    tl.store(small + row * width + column, (value / scale).to(tl.float8e4nv), column < width)
