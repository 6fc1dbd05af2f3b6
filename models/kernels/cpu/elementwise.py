"""Norms, rotary embedding and activations, each in one pass."""

from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from shardline.models.kernels.cpu.jit import (
    are_dense,
    as_bits,
    exp,
    floats,
    from_bits,
    integers,
    kernel,
    thread_count,
    thread_index,
)
from shardline.models.kernels.layout import Rotation
from shardline.models.kernels.plain import elementwise as plain

LARGE = 16384
"""Fewer elements than this are done sooner than a second thread starts."""


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if residual is None or residual.shape != x.shape or not are_dense(x, residual, weight):
        return plain.add_rms_norm(x, residual, weight, eps)
    normed, total, size = torch.empty_like(x), torch.empty_like(x), x.numel()
    pointers = x.data_ptr(), residual.data_ptr(), weight.data_ptr(), normed.data_ptr(), total.data_ptr()
    _add_rms_norm(size > LARGE, *pointers, size, weight.numel(), as_bits(eps))
    return normed, total


@kernel
def _add_rms_norm(arguments: Any) -> None:
    x, residual, weight, normed, total, size, width, eps = carray(arguments, 8)
    for start in range(thread_index() * width, size, thread_count() * width):
        squares = np.float32(0)
        for at in range(start, start + width):
            value = floats(x)[at] + floats(residual)[at]
            floats(total)[at] = value
            squares += value * value
        scale = np.float32(1) / np.sqrt(squares / np.float32(width) + from_bits(eps))
        for column in range(width):
            floats(normed)[start + column] = floats(total)[start + column] * scale * floats(weight)[column]


def gated(x: Tensor, activation: str) -> Tensor:
    if activation != "silu" or x.ndim != 2 or not x.is_contiguous():
        return plain.gated(x, activation)
    rows, width = x.shape
    result = x.new_empty(rows, width // 2)
    _gated_silu(rows * width > LARGE, x.data_ptr(), result.data_ptr(), rows, width // 2)
    return result


@kernel
def _gated_silu(arguments: Any) -> None:
    x, result, rows, width = carray(arguments, 4)
    for row in range(thread_index(), rows, thread_count()):
        for column in range(width):
            gate, up = floats(x)[2 * row * width + column], floats(x)[(2 * row + 1) * width + column]
            floats(result)[row * width + column] = gate / (np.float32(1) + exp(-gate)) * up


def rotate_and_store(qkv: Tensor, rotation: Rotation, cache: Tensor, slots: Tensor) -> Tensor:
    cos, sin, interleaved = rotation
    if not are_dense(qkv, cos, sin, cache):
        return plain.rotate_and_store(qkv, rotation, cache, slots)
    tokens, heads, dim = qkv.shape
    stored = cache.shape[2]
    queries = qkv.new_empty(tokens, heads - stored, dim)
    pointers = qkv.data_ptr(), cos.data_ptr(), sin.data_ptr(), slots.data_ptr(), cache.data_ptr(), queries.data_ptr()
    _rotate_and_store(tokens * heads * dim > LARGE, *pointers, tokens, heads, stored, dim, cos.shape[2], interleaved)
    return queries


@kernel
def _rotate_and_store(arguments: Any) -> None:
    qkv, cos, sin, slots, cache, queries, tokens, heads, stored, dim, channels, interleaved = carray(arguments, 12)
    asking, half = heads - stored, channels // 2
    for token in range(thread_index(), tokens, thread_count()):
        cosines, sines = floats(cos + 4 * token * channels), floats(sin + 4 * token * channels)
        for head in range(heads):
            x = floats(qkv + 4 * (token * heads + head) * dim)
            if head < asking:
                y = floats(queries + 4 * (token * asking + head) * dim)
            else:
                y = floats(cache + 4 * (integers(slots)[token] * stored + head - asking) * dim)
            rotated = channels if head < heads - stored // 2 else 0
            if interleaved:
                for at in range(rotated):
                    y[at] = x[at] * cosines[at] + x[at ^ 1] * sines[at]
            elif rotated:
                for at in range(half):
                    y[at] = x[at] * cosines[at] + x[at + half] * sines[at]
                for at in range(half, channels):
                    y[at] = x[at] * cosines[at] + x[at - half] * sines[at]
            for at in range(rotated, dim):
                y[at] = x[at]
