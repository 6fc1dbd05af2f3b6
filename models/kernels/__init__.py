"""The operations that model code calls, without knowing which implementation runs."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from shardline.models.kernels.panels import CAN_COMPILE
from shardline.models.kernels.plain import attention as _attention
from shardline.models.kernels.plain import elementwise as _elementwise
from shardline.models.kernels.plain import experts as _experts
from shardline.models.kernels.plain import products as _products
from shardline.models.kernels.plain import sampling as _sampling
from shardline.models.kernels.plain.elementwise import store

__all__ = [
    "activate",
    "add_rms_norm",
    "experts",
    "fp8_matmul",
    "full_attention",
    "gated",
    "gemv",
    "paged_attention",
    "panel_product",
    "rotate",
    "rotate_and_store",
    "sample",
    "store",
]

P = ParamSpec("P")
R = TypeVar("R")

Kernel = Callable[..., Any]

PLAIN: dict[str, Kernel] = {}
"""Each kernel's plain PyTorch form, which is the reference and runs wherever no faster form has been chosen."""
_on_cpu: dict[str, Kernel] = {}
_on_gpu: dict[str, Kernel] = {}


def _by_device(plain: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """Make a kernel that runs the form chosen for the device of its first argument."""
    name = plain.__name__
    PLAIN[name] = plain

    @wraps(plain)
    def kernel(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if x.is_cuda:
            return _on_gpu.get(name, plain)(x, *args, **kwargs)
        chosen = _on_cpu.get(name, plain) if x.dtype is torch.float32 else plain
        return chosen(x, *args, **kwargs)

    return kernel


def use_on_gpu(forms: Mapping[str, Kernel]) -> None:
    """Run these forms on GPU tensors from now on, and the plain form of every other kernel."""
    _on_gpu.clear()
    _on_gpu.update(forms)


def is_compiled_for_cpu() -> bool:
    return bool(_on_cpu)


def use_on_cpu(forms: Mapping[str, Kernel]) -> None:
    """Run these forms on float32 CPU tensors from now on, and the plain form of every other kernel."""
    _on_cpu.clear()
    _on_cpu.update(forms)


def compile_for_cpu() -> None:
    """Put the compiled kernels to use if this processor has them. It takes seconds unless they are cached on disk."""
    if CAN_COMPILE:
        from shardline.models.kernels import cpu

        use_on_cpu({name: getattr(cpu, name) for name in cpu.__all__})


activate = _by_device(_elementwise.activate)
add_rms_norm = _by_device(_elementwise.add_rms_norm)
experts = _by_device(_experts.experts)
fp8_matmul = _by_device(_products.fp8_matmul)
full_attention = _by_device(_attention.full_attention)
gated = _by_device(_elementwise.gated)
gemv = _by_device(_products.gemv)
paged_attention = _by_device(_attention.paged_attention)
panel_product = _by_device(_products.panel_product)
rotate = _by_device(_elementwise.rotate)
rotate_and_store = _by_device(_elementwise.rotate_and_store)
sample = _by_device(_sampling.sample)
