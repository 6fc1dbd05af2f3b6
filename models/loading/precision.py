"""Chooses number formats for a device."""

from dataclasses import dataclass

import torch

from shardline.models.errors import SetupError
from shardline.models.kernels import products
from shardline.models.kernels.panels import CAN_COMPILE, Format
from shardline.models.kernels.products import Packer


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    """Of activations, and of every parameter outside a matrix product."""
    decoder: Packer = products.plain
    tower: Packer = products.plain
    head: Packer | None = None
    """For the product that makes the logits, if not the decoder's."""
    cache: torch.dtype | None = None
    """Of the KV cache, if not the activations'."""
    experts: Format | None = None
    """Of routed experts, if they are held in panels."""

    def packer(self, path: str) -> Packer:
        if self.head and path == "lm_head":
            return self.head
        return self.tower if path.startswith("tower") else self.decoder


def choose_precision(dtype: str, device: torch.device, quantize: str | None = None) -> Precision:
    if device.type == "cuda":
        return _gpu_precision(dtype, torch.cuda.get_device_capability(device), quantize)
    return _cpu_precision(dtype, quantize)


def _cpu_precision(dtype: str, quantize: str | None) -> Precision:
    if quantize == "fp8":
        raise SetupError("Quantizing to fp8 needs a GPU, and this replica runs on CPUs; int8 works there.")
    if quantize and (not CAN_COMPILE or dtype not in ("auto", "float32")):
        raise SetupError("Quantizing to int8 needs float32 activations, and Linux on a processor with AVX2.")
    if not quantize and (dtype != "auto" or not CAN_COMPILE):
        return Precision(torch.float32 if dtype == "auto" else getattr(torch, dtype))
    format = Format.W8_X16 if quantize else Format.W16_X16
    decoder = tower = products.in_panels(format)
    if quantize and torch.cpu._is_vnni_supported():
        tower = products.in_panels(Format.W8_X8)  # The decoder's outliers would not survive 8 bits.
    elif not quantize and torch.cpu._is_amx_tile_supported():
        tower = products.bfloat16_products
    return Precision(torch.float32, decoder, tower, cache=torch.float16, experts=format)


def _gpu_precision(dtype: str, capability: tuple[int, int], quantize: str | None) -> Precision:
    name = "sm_{}{}".format(*capability)
    if capability < (8, 0):
        raise SetupError(f"This GPU is {name}, and the kernels need sm_80 (Ampere) or later.")
    number_format = torch.bfloat16 if dtype == "auto" else getattr(torch, dtype)
    if quantize == "int8":
        raise SetupError("Quantizing to int8 is for CPUs, and this replica runs on GPUs; fp8 works there.")
    if not quantize:
        return Precision(number_format, products.GpuProduct)
    if capability < (8, 9):
        raise SetupError(f"This GPU is {name}, and quantizing to fp8 needs sm_89 (Ada) or later.")
    if number_format != torch.bfloat16:
        raise SetupError(f"Quantizing to fp8 needs bfloat16 activations, not {dtype}.")
    return Precision(number_format, products.fp8, head=products.GpuProduct)
