"""Arithmetic for launches. Triton's own helpers cost microseconds a call outside a kernel."""

from torch import Tensor


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def dense_rows(x: Tensor) -> Tensor:
    """Kernels take the stride of every axis but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()
