"""How the KV cache and rotary tables are laid out, for every implementation of the kernels.

One layer's cache is [blocks, BLOCK_SIZE, 2 * kv_heads, head_dim], keys before values. A slot is
block * BLOCK_SIZE + offset.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

HALF_MAX = 65504
"""Wider keys and values are clamped to this on their way into a float16 cache."""


@dataclass
class Paging:
    """Where a step's new keys go, and which keys each of its query tokens sees."""

    slots: Tensor
    """For each new key, its slot."""
    tables: Tensor
    """For each sequence, its blocks, padded with block 0."""
    starts: Tensor
    """For each sequence, its first query token, and then the number of tokens."""
    first: Tensor
    """For each query token, the first position of its sequence that it sees."""
    end: Tensor
    """For each query token, the position after the last that it sees. A token that sees nothing gets zeros."""
    counts: list[int]
    """For each sequence, its number of query tokens. Sequences with one come first."""
    lengths: list[int]
    """For each sequence, no less than its largest `end`."""
    memo: dict[Any, Any] = field(default_factory=dict)
    """What a kernel works out once for all the layers of a step."""


class Rotation(NamedTuple):
    """Rotates the leading channels of each head: x * cos + partner(x) * sin. Both are float32 [tokens, 1, channels],
    and `sin` carries the sign."""

    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    """Whether a channel's partner is its neighbour, and not its twin in the other half."""
