"""Float32 kernels for a CPU's decode steps, where a dozen small PyTorch operations cost more than their arithmetic.

Numba compiles them as this package is imported, without a system compiler, and caches them on disk.
"""

from shardline.models.kernels.cpu.attention import paged_attention
from shardline.models.kernels.cpu.elementwise import add_rms_norm, gated, rotate_and_store

__all__ = ["add_rms_norm", "gated", "paged_attention", "rotate_and_store"]
