"""The operations that model code calls, without knowing which implementation runs."""

from shardline.models.kernels.plain.attention import paged_attention
from shardline.models.kernels.plain.elementwise import add_rms_norm, gated, rotate, rotate_and_store, store
from shardline.models.kernels.plain.experts import experts
from shardline.models.kernels.plain.sampling import sample

__all__ = ["add_rms_norm", "experts", "gated", "paged_attention", "rotate", "rotate_and_store", "sample", "store"]
