"""The memory of one rank's KV cache."""

import math

import numpy as np
import torch
from torch import Tensor

from shardline.models.contract.blocks import BLOCK_SIZE
from shardline.models.contract.model import CacheSpec


def allocate_cache(spec: CacheSpec, blocks: int, like: Tensor) -> Tensor:
    """Make a zeroed cache. Attention multiplies unwritten slots by zero, so they must not be NaN."""
    shape = _cache_shape(spec, blocks)
    if like.is_cuda:
        return like.new_zeros(shape)
    return torch.from_numpy(np.zeros(math.prod(shape) * like.itemsize, np.uint8)).view(like.dtype).view(shape)


def block_bytes(spec: CacheSpec, dtype: torch.dtype) -> int:
    return math.prod(_cache_shape(spec, 1)) * dtype.itemsize


def _cache_shape(spec: CacheSpec, blocks: int) -> tuple[int, ...]:
    return spec.layers, blocks, BLOCK_SIZE, 2 * spec.kv_heads, spec.head_dim
