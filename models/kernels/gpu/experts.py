"""The routed half of a mixture-of-experts layer: list each expert's tokens, multiply twice, and sum.

A choice is an index into the flattened `chosen`. Results are kept by choice, so no two programs add to one place, and
every run gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.models.kernels.gpu.elementwise import activated
from shardline.models.kernels.gpu.launch import dense_rows, tiles

FEW_TOKENS = 128
"""Up to here an expert has a handful of tokens, and the time goes into reading its weights."""
TILE = 1024


def experts(x: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, weights: Tensor, activation: str) -> Tensor:
    x, chosen = dense_rows(x), chosen.contiguous()
    (tokens, k), (count, hidden, width) = chosen.shape, down.shape
    choices = tokens * k
    lists = x.new_empty(count, choices, dtype=torch.int32)
    lengths = lists.new_empty(count)
    _list_choices[(count,)](chosen, lists, lengths, choices, TILE=TILE)

    exact = x.dtype == torch.float32
    rows, columns, depth = (16, 32, 32) if exact else (16, 32, 128) if tokens <= FEW_TOKENS else (64, 64, 64)

    def multiply(inputs: Tensor, matrices: Tensor, outputs: int, per_input: int, activation: str | None) -> Tensor:
        out = x.new_empty(choices, outputs)
        tile = columns if activation else 2 * columns
        _multiply[tiles(outputs, tile), count](
            inputs, matrices, out, lists, lengths, choices, inputs.shape[1], outputs,
            inputs.stride(0), *matrices.stride(),
            PER_INPUT=per_input, ACTIVATION=activation, ROWS=rows, COLUMNS=tile, DEPTH=depth,
            num_stages=1 if exact else 4,
        )  # fmt: skip
        return out

    results = multiply(multiply(x, gate_up, width, k, activation), down, hidden, 1, None)
    out = x.new_empty(tokens, hidden)
    _sum_choices[tokens, tiles(hidden, TILE)](results, chosen, weights.contiguous(), out, hidden, K=k, TILE=TILE)
    return out


@triton.jit(do_not_specialize=["chosen", "choices"])
def _list_choices(chosen, lists, lengths, choices, TILE: tl.constexpr):
    expert = tl.program_id(0)
    length = 0
    for start in range(0, choices, TILE):
        choice = start + tl.arange(0, TILE)
        mine = tl.load(chosen + choice, choice < choices, -1) == expert
        tl.store(lists + expert * choices + length + tl.cumsum(mine.to(tl.int32), 0) - 1, choice, mine)
        length += tl.sum(mine.to(tl.int32))
    tl.store(lengths + expert, length)


@triton.jit(do_not_specialize=["choices"])
def _multiply(
    x, matrices, out, lists, lengths, choices, inputs, outputs, x_stride, expert_stride, output_stride, input_stride,
    PER_INPUT: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Some columns of one expert's product. With an activation, its matrix is the gate's and then the up's."""
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    expert = tl.program_id(1)
    # Columns past the last wrap round and are never stored. That spares the loop a mask, and the registers it takes.
    matrix = matrices + expert.to(tl.int64) * expert_stride + column % outputs * output_stride
    length = tl.load(lengths + expert)
    for start in range(0, length, ROWS):
        row = start + tl.arange(0, ROWS)
        choice = tl.load(lists + expert * choices + row, row < length, 0).to(tl.int64)[:, None]
        source = x + choice // PER_INPUT * x_stride
        result = tl.zeros([ROWS, COLUMNS], tl.float32)
        up = tl.zeros([ROWS, COLUMNS], tl.float32)
        for at in range(0, inputs, DEPTH):
            inner = at + tl.arange(0, DEPTH)
            a = tl.load(source + inner[None, :], (row < length)[:, None] & (inner < inputs)[None, :], 0.0)
            place, inside = matrix + inner[:, None] * input_stride, (inner < inputs)[:, None]
            result = tl.dot(a, tl.load(place, inside, 0.0), result, input_precision="ieee")
            if ACTIVATION is not None:
                up = tl.dot(a, tl.load(place + outputs * output_stride, inside, 0.0), up, input_precision="ieee")
        if ACTIVATION is not None:
            result = activated(result, ACTIVATION) * up
        tl.store(out + choice * outputs + column, result, (row < length)[:, None] & (column < outputs))


@triton.jit(do_not_specialize=["chosen", "weights"])
def _sum_choices(results, chosen, weights, out, hidden, K: tl.constexpr, TILE: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for index in tl.static_range(K):
        choice = token * K + index
        taken = tl.load(chosen + choice) >= 0
        result = tl.load(results + choice * hidden + column, taken & (column < hidden), 0.0)
        total += result.to(tl.float32) * tl.load(weights + choice, taken, 0.0).to(tl.float32)
    tl.store(out + token * hidden + column, total, column < hidden)
