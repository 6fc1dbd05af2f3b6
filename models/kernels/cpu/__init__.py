"""Kernels for float32 tensors on x86 CPUs with AVX2. Numba compiles them on import, or reads them from its cache."""

from shardline.models.kernels.cpu.adapters import add_terms
from shardline.models.kernels.cpu.attention import full_attention, paged_attention
from shardline.models.kernels.cpu.elementwise import activate, add_rms_norm, gated, rotate_and_store
from shardline.models.kernels.cpu.products import panel_product
from shardline.models.kernels.cpu.sampling import sample
from shardline.models.kernels.cpu.tape import Tape

__all__ = [
    "Tape",
    "activate",
    "add_rms_norm",
    "add_terms",
    "full_attention",
    "gated",
    "paged_attention",
    "panel_product",
    "rotate_and_store",
    "sample",
]
