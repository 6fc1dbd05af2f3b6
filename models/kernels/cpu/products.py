"""Products in integers, whose instructions do two or four times the work of float32's, between float32 tensors."""

from typing import Any

import torch
from numba import carray
from torch import Tensor

from shardline.models.kernels.cpu.jit import inlined, integers, keep, kernel, own_run
from shardline.models.kernels.cpu.tile import blank_rows, to_bytes, to_words, w8_x8_tile, w8_x16_tile, w16_x16_tile
from shardline.models.kernels.panels import PANEL, PANEL_HEADER, TILE_ROWS, Format, Panels

BLOCK_ROWS = 8 * TILE_ROWS
"""So many rows stay in the processor's cache while all the panels pass."""


def panel_product(x: Tensor, panels: Panels, starts: Tensor | None = None) -> Tensor:
    data, format, inputs, outputs = panels
    *leading, depth = x.shape
    assert depth == inputs
    x, columns = x.contiguous(), outputs + -outputs % PANEL
    result = (torch.empty if starts is None else torch.zeros)(*leading, columns, dtype=torch.float32)
    pointers = x.data_ptr(), data.data_ptr(), result.data_ptr(), 0 if starts is None else starts.data_ptr()
    count = x.numel() // inputs if starts is None else len(data)
    _multiply(inputs * outputs > 2**16, *pointers, count, inputs, *data.shape[-2:], format)
    return result if columns == outputs else result[..., :outputs].contiguous()


@inlined
def _multiply_rows(x: int, data: int, result: int, rows: int, shape: Any) -> None:
    inputs, panels, panel_bytes, format = shape
    steps, out_stride = -(-inputs // 4) * (1 if format == Format.W8_X8 else 2), 4 * panels * PANEL
    memory, block, stride = blank_rows(min(rows, BLOCK_ROWS), 4 * steps)
    held = -1
    for task in own_run(-(-rows // BLOCK_ROWS) * panels):
        top, panel = task // panels * BLOCK_ROWS, data + task % panels * panel_bytes
        height = min(BLOCK_ROWS, rows - top)
        if held != top:  # Each thread rounds for itself, which is sooner done than waiting for another.
            held = top
            for row in range(height):
                if format == Format.W8_X8:
                    to_bytes(x + 4 * (top + row) * inputs, inputs, block + row * stride)
                else:
                    to_words(x + 4 * (top + row) * inputs, inputs, block + row * stride)
        tiles, weights = -(-height // TILE_ROWS), (panel, panel + PANEL_HEADER)
        for index in range(tiles):
            first = index * TILE_ROWS
            count, some = min(TILE_ROWS, height - first), (block + first * stride, stride)
            out = result + (top + first) * out_stride + 4 * (task % panels) * PANEL, out_stride
            ahead = panel + panel_bytes + index * panel_bytes // tiles, -(-panel_bytes // (tiles * steps))
            if format == Format.W16_X16:
                w16_x16_tile(count, steps, some, weights, out, ahead)
            elif format == Format.W8_X16:
                w8_x16_tile(count, steps, some, weights, out, ahead)
            else:
                w8_x8_tile(count, steps, some, weights, out, ahead)
    keep(memory)


@kernel
def _multiply(arguments: Any) -> None:
    """`count` is of rows, or with `starts` of matrices."""
    x, data, result, starts, count, inputs, panels, panel_bytes, format = carray(arguments, 9)
    for matrix in range(count if starts else 1):
        first, end = (integers(starts)[matrix], integers(starts)[matrix + 1]) if starts else (0, count)
        if first < end:
            rows, out = x + 4 * first * inputs, result + 4 * first * panels * PANEL
            own = data + matrix * panels * panel_bytes
            _multiply_rows(rows, own, out, end - first, (inputs, panels, panel_bytes, format))
