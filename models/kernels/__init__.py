"""The operations that model code calls, without knowing which implementation runs."""

import importlib
import logging
from collections.abc import Callable
from functools import cache, wraps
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
    "full_attention",
    "gated",
    "paged_attention",
    "panel_product",
    "rotate",
    "rotate_and_store",
    "sample",
    "store",
]

P = ParamSpec("P")
R = TypeVar("R")

_on_cpu: dict[str, Callable[..., Any]] = {}


def _by_device(
    plain: Callable[Concatenate[Tensor, P], R], in_triton: bool = True
) -> Callable[Concatenate[Tensor, P], R]:
    """Run the function of the same name in `gpu`, whose import brings in Triton, or in `cpu` once compiled."""
    name = plain.__name__

    @cache
    def on_gpu() -> Callable[Concatenate[Tensor, P], R]:
        return (
            getattr(importlib.import_module(plain.__module__.replace(".plain.", ".gpu.")), name) if in_triton else plain
        )

    @wraps(plain)
    def kernel(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        chosen = on_gpu() if x.is_cuda else _on_cpu.get(name, plain) if x.dtype is torch.float32 else plain
        return chosen(x, *args, **kwargs)

    return kernel


def is_compiled_for_cpu() -> bool:
    return bool(_on_cpu)


def compile_for_cpu() -> None:
    """Takes seconds the first time. Until it returns, and wherever it cannot work, the plain kernels run."""
    if not CAN_COMPILE:
        return
    try:
        from shardline.models.kernels import cpu
    except Exception as error:
        logging.getLogger(__name__).warning("The compiled CPU kernels are unavailable: %s", error)
    else:
        _on_cpu.update({name: getattr(cpu, name) for name in cpu.__all__})


activate = _by_device(_elementwise.activate, in_triton=False)
add_rms_norm = _by_device(_elementwise.add_rms_norm)
experts = _by_device(_experts.experts)
full_attention = _by_device(_attention.full_attention, in_triton=False)
gated = _by_device(_elementwise.gated)
paged_attention = _by_device(_attention.paged_attention)
panel_product = _by_device(_products.panel_product, in_triton=False)
rotate = _by_device(_elementwise.rotate)
rotate_and_store = _by_device(_elementwise.rotate_and_store)
sample = _by_device(_sampling.sample)
