"""Norms, rotary embedding and activations, each in one pass."""

import math
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from shardline.models.kernels.cpu.jit import (
    are_dense,
    as_bits,
    floats,
    from_bits,
    halves,
    inlined,
    integers,
    kernel,
    own_run,
    thread_count,
    thread_index,
)
from shardline.models.kernels.cpu.lanes import exp2, store_one
from shardline.models.kernels.layout import HALF_MAX, Rotation
from shardline.models.kernels.plain import elementwise as plain

LARGE = 16384
"""Fewer elements than this are done sooner than a second thread starts."""
GELU = math.sqrt(8 / math.pi)
SIGMOIDS = {
    name: [as_bits(-factor / math.log(2)) for factor in factors]
    for name, factors in {
        "silu": (1, 0),
        "quick_gelu": (1.702, 0),
        "gelu_pytorch_tanh": (GELU, 0.044715 * GELU),
    }.items()
}
"""The activations that are x * sigmoid(a * x + b * x**3), each with a and b as `exp2` needs them."""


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
    if activation not in SIGMOIDS or x.ndim != 2 or not x.is_contiguous():
        return plain.gated(x, activation)
    rows, width = x.shape
    result = x.new_empty(rows, width // 2)
    _activate(rows * width > LARGE, x.data_ptr(), result.data_ptr(), rows, width // 2, True, *SIGMOIDS[activation])
    return result


def activate(x: Tensor, activation: str) -> Tensor:
    if activation not in SIGMOIDS or not x.is_contiguous():
        return plain.activate(x, activation)
    size, width = x.numel(), x.shape[-1]
    _activate(size > LARGE, x.data_ptr(), x.data_ptr(), size // width, width, False, *SIGMOIDS[activation])
    return x


@inlined
def _sigmoid_times(x: Any, linear: int, cubic: int) -> Any:
    return x / (np.float32(1) + exp2(x * (from_bits(linear) + from_bits(cubic) * x * x)))


@kernel
def _activate(arguments: Any) -> None:
    source, result, rows, width, is_gated, linear, cubic = carray(arguments, 7)
    for row in own_run(rows):
        x, y = floats(source + 8 * row * width), floats(result + 4 * row * width)
        if is_gated:
            for at in range(width):
                y[at] = _sigmoid_times(x[at], linear, cubic) * x[width + at]
        else:
            for at in range(width):
                y[at] = _sigmoid_times(y[at], linear, cubic)


def rotate_and_store(qkv: Tensor, rotation: Rotation, cache: Tensor, slots: Tensor) -> Tensor:
    cos, sin, interleaved = rotation
    if not are_dense(qkv, cos, sin) or not cache.is_contiguous():
        return plain.rotate_and_store(qkv, rotation, cache, slots)
    tokens, heads, dim = qkv.shape
    stored = cache.shape[2]
    queries = qkv.new_empty(tokens, heads - stored, dim)
    pointers = qkv.data_ptr(), cos.data_ptr(), sin.data_ptr(), slots.data_ptr(), cache.data_ptr(), queries.data_ptr()
    shape = tokens, heads, stored, dim, cos.shape[2], interleaved, cache.itemsize
    _rotate_and_store(tokens * heads * dim > LARGE, *pointers, *shape)
    return queries


@kernel
def _rotate_and_store(arguments: Any) -> None:
    qkv, cos, sin, slots, cache, queries, tokens, heads, stored, dim, channels = carray(arguments, 13)[:11]
    interleaved, itemsize = carray(arguments, 13)[11:]
    wide = np.empty(dim, np.float32)
    asking, half = heads - stored, channels // 2
    for token in range(thread_index(), tokens, thread_count()):
        cosines, sines = floats(cos + 4 * token * channels), floats(sin + 4 * token * channels)
        for head in range(heads):
            x = floats(qkv + 4 * (token * heads + head) * dim)
            place = cache + itemsize * (integers(slots)[token] * stored + head - asking) * dim
            if head < asking:
                y = floats(queries + 4 * (token * asking + head) * dim)
            else:
                y = floats(np.int64(wide.ctypes.data) if itemsize == 2 else place)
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
            if head >= asking and itemsize == 2:
                for at in range(dim):
                    store_one(halves(place), at, min(max(wide[at], np.float32(-HALF_MAX)), np.float32(HALF_MAX)))
