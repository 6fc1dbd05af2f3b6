"""Chooses number formats for a device."""

from dataclasses import dataclass

import torch

from shardline.models.kernels import products
from shardline.models.kernels.products import Packer


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    """Of activations, the KV cache and every parameter outside a matrix product."""
    decoder: Packer = products.plain
    tower: Packer = products.plain

    def packer(self, path: str) -> Packer:
        return self.tower if path.startswith("tower") else self.decoder


def choose_precision(dtype: str, device: torch.device) -> Precision:
    if dtype != "auto":
        return Precision(getattr(torch, dtype))
    if device.type == "cuda":
        return Precision(torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16)
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return Precision(torch.float32)
    return Precision(torch.float32, products.half_weights, products.half_weights)
