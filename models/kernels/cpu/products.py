"""Float32 arithmetic on 16-bit or 8-bit weights, which are fetched while the ones before are multiplied."""

from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from shardline.models.kernels.cpu.jit import floats, from_bits, int32s, kernel, own_run, uint8s
from shardline.models.kernels.cpu.tile import float16_tile, int8_tile
from shardline.models.kernels.panels import PANEL, TILE_ROWS, Panels

BLOCK_ROWS = 6 * TILE_ROWS
"""So many rows stay in the processor's cache while all the panels pass."""


def panel_product(x: Tensor, panels: Panels) -> Tensor:
    weights, scales, bias, inputs, outputs = panels
    *leading, depth = x.shape
    assert depth == inputs
    x, columns = x.contiguous(), outputs + -outputs % PANEL
    result = torch.empty(*leading, columns, dtype=torch.float32)
    pointers = x.data_ptr(), weights.data_ptr(), scales.data_ptr(), bias.data_ptr(), result.data_ptr()
    _multiply(inputs * outputs > 2**16, *pointers, x.numel() // inputs, inputs, columns, weights.itemsize)
    return result if columns == outputs else result[..., :outputs].contiguous()


@kernel
def _multiply(arguments: Any) -> None:
    x, weights, scales, bias, result, rows, inputs, columns, itemsize = carray(arguments, 9)
    panels, panel_bytes = columns // PANEL, inputs * PANEL * itemsize
    for task in own_run(-(-rows // BLOCK_ROWS) * panels):
        top, column = task // panels * BLOCK_ROWS, task % panels * PANEL
        panel, tiles = weights + task % panels * panel_bytes, -(-min(BLOCK_ROWS, rows - top) // TILE_ROWS)
        for index in range(tiles):
            first = top + index * TILE_ROWS
            count, out = min(TILE_ROWS, rows - first), result + 4 * (first * columns + column)
            ahead = panel + panel_bytes + index * panel_bytes // tiles, -(-PANEL * itemsize // tiles)
            if itemsize == 1:
                int8_tile(count, inputs, (x + 4 * first * inputs, inputs), panel, (out, columns), ahead)
            else:
                float16_tile(count, inputs, (x + 4 * first * inputs, inputs), panel, (out, columns), ahead)
            for row in range(count):
                y = floats(out + 4 * row * columns)
                for at in range(PANEL):
                    y[at] = y[at] * floats(scales)[column + at] + floats(bias)[column + at]


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    rows = rows.contiguous()
    narrow, scales = torch.empty_like(rows, dtype=torch.uint8), rows.new_empty(len(rows), 1)
    _quantize(True, rows.data_ptr(), narrow.data_ptr(), scales.data_ptr(), *rows.shape)
    return narrow, scales


@kernel
def _quantize(arguments: Any) -> None:
    source, target, scales, rows, width = carray(arguments, 5)
    for row in own_run(rows):
        x, y = floats(source + 4 * row * width), uint8s(target + row * width)
        # Without their sign, floats order as their bits do, and a maximum of integers vectorises.
        bits, most = int32s(source + 4 * row * width), np.int32(0)
        for at in range(width):
            most = max(most, np.int32(bits[at] & 0x7FFFFFFF))
        scale = floats(scales)[row] = max(from_bits(most), np.float32(1e-30)) / np.float32(127)
        for at in range(width):
            y[at] = np.uint8(np.int32(np.rint(x[at] / scale)) + 128)
