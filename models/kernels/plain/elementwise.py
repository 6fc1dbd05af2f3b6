"""Norms, rotary embedding and activations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline.models.kernels.layout import HALF_MAX, Rotation

# By the names that configs use.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
}


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum."""
    total = x if residual is None else x + residual
    return torch.rms_norm(total, weight.shape, weight, eps), total


def activate(x: Tensor, activation: str) -> Tensor:
    """`x` may be overwritten."""
    return ACTIVATIONS[activation](x)


def gated(x: Tensor, activation: str) -> Tensor:
    """The activation of the first half of the last axis, times the second half."""
    gate, up = x.chunk(2, -1)
    return ACTIVATIONS[activation](gate).mul_(up)


def rotate(heads: Tensor, rotation: Rotation) -> None:
    """Rotate [tokens, heads, dim] in place."""
    cos, sin, interleaved = rotation
    channels = cos.shape[-1]
    x = heads if channels == heads.shape[-1] else heads[..., :channels]
    partner = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if interleaved else x.roll(channels // 2, -1)
    torch.addcmul(x * cos, partner, sin, out=x)


def rotate_and_store(qkv: Tensor, rotation: Rotation, cache: Tensor, slots: Tensor) -> Tensor:
    """Rotate the queries and keys of [tokens, heads, dim], write its keys and values to the cache, and return the
    queries. `qkv` is overwritten."""
    stored = cache.shape[2]
    rotate(qkv[:, : -stored // 2], rotation)
    store(qkv[:, -stored:], cache, slots)
    return qkv[:, :-stored]


def store(keys_and_values: Tensor, cache: Tensor, slots: Tensor) -> None:
    if keys_and_values.dtype is not cache.dtype:
        keys_and_values = keys_and_values.clamp(-HALF_MAX, HALF_MAX).half()
    cache.flatten(0, 1).index_copy_(0, slots, keys_and_values)
