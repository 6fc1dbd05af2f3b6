"""Chooses number formats for a device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardline.models import kernels
from shardline.models.errors import SetupError
from shardline.models.kernels import products
from shardline.models.kernels.panels import Format
from shardline.models.kernels.products import Packer
from shardline.models.loading.quantized import read_scheme
from shardline.models.registry import Family

ENDS = ("lm_head", "projector", "connector")
"""How the paths of the layers at the decoder's two ends begin. Every logit or image passes through one of them."""


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    """Of activations, and of every parameter outside a matrix product."""
    decoder: Packer = products.plain
    tower: Packer = products.plain
    ends: Packer | None = None
    """For the head and the projectors, if not the decoder's."""
    cache: torch.dtype | None = None
    """Of the KV cache, if not the activations'."""
    experts: Format | None = None
    """Of routed experts, if they are held in panels."""
    weights: str = ""
    """The name of the weights' format, if it is not the activations'."""

    @property
    def name(self) -> str:
        activations = str(self.dtype).removeprefix("torch.")
        return f"{activations} with {self.weights} weights" if self.weights else activations

    def packer(self, path: str) -> Packer:
        if self.ends and path.startswith(ENDS):
            return self.ends
        return self.tower if path.startswith("tower") else self.decoder


def precision_for(
    folder: Path, family: Family, config: Any, device: torch.device, dtype: str, quantize: str | None
) -> Precision:
    """Choose the formats for a checkpoint. On a GPU, `auto` keeps FP8 and float16 weights as they are where it can."""
    if device.type == "cuda" and dtype == "auto" and not quantize:
        scheme = read_scheme(folder)
        if scheme and scheme.is_fp8 and not fp8_obstacle(torch.cuda.get_device_capability(device)):
            quantize = "fp8"
        elif family.model.fits_float16 and (config.dtype or config.text_config.dtype) is torch.float16:
            dtype = "float16"
    return choose_precision(dtype, device, quantize)


def choose_precision(dtype: str, device: torch.device, quantize: str | None = None) -> Precision:
    """Choose the formats that the settings name, or refuse those that the device cannot run."""
    if device.type == "cuda":
        return _gpu_precision(dtype, torch.cuda.get_device_capability(device), quantize)
    return _cpu_precision(dtype, quantize)


def fp8_obstacle(capability: tuple[int, int]) -> str:
    """Say why a GPU cannot multiply in fp8, or return nothing if it can."""
    if capability < (8, 9):
        return "This GPU is sm_{}{}, and quantizing to fp8 needs sm_89 (Ada) or later.".format(*capability)
    # Before 2.12, PyTorch sets Ada's fp8 product up on the wrong stream, which can hang the GPU.
    if capability == (8, 9) and torch.__version__ < "2.12":
        return f"Quantizing to fp8 on sm_89 (Ada) needs torch 2.12 or later, not {torch.__version__}."
    return ""


def _cpu_precision(dtype: str, quantize: str | None) -> Precision:
    if quantize == "fp8":
        raise SetupError("Quantizing to fp8 needs a GPU, and this replica runs on CPUs; int8 works there.")
    if quantize and (not kernels.is_compiled_for_cpu() or dtype not in ("auto", "float32")):
        raise SetupError("Quantizing to int8 needs float32 activations, and the compiled kernels (Linux with AVX2).")
    if not quantize and (dtype != "auto" or not kernels.is_compiled_for_cpu()):
        return Precision(torch.float32 if dtype == "auto" else getattr(torch, dtype))
    format = Format.W8_X16 if quantize else Format.W16_X16
    decoder = tower = products.in_panels(format)
    if quantize and torch.cpu._is_vnni_supported():
        tower = products.in_panels(Format.W8_X8)  # The decoder's outliers would not survive 8 bits.
    elif not quantize and torch.cpu._is_amx_tile_supported():
        tower = products.bfloat16_products
    return Precision(torch.float32, decoder, tower, cache=torch.float16, experts=format, weights=quantize or "int16")


def _gpu_precision(dtype: str, capability: tuple[int, int], quantize: str | None) -> Precision:
    number_format = torch.bfloat16 if dtype == "auto" else getattr(torch, dtype)
    if quantize == "int8":
        raise SetupError("Quantizing to int8 is for CPUs, and this replica runs on GPUs; fp8 works there.")
    if not quantize:
        return Precision(number_format, products.GpuProduct)
    if obstacle := fp8_obstacle(capability):
        raise SetupError(obstacle)
    if number_format != torch.bfloat16:
        raise SetupError(f"Quantizing to fp8 needs bfloat16 activations, not {dtype}.")
    return Precision(number_format, products.fp8, ends=products.GpuProduct, weights="fp8")
