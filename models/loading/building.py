"""What a model may need while it is built without its weights, and once it has them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode


class Derived(nn.Module, ABC):
    """A module with constants that follow from its weights."""

    @abstractmethod
    def derive(self) -> None:
        """Called once, when the whole model is loaded and on its device."""


class Uninitialised(TorchFunctionMode):
    """Leaves tensors without storage unfilled, since PyTorch is slow to pretend to fill them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == nn.init.__name__ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextmanager
def building(device: str, dtype: torch.dtype) -> Iterator[None]:
    """Sets the device and the type of new tensors that name neither."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device), Uninitialised():
            yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def real_buffers() -> Iterator[None]:
    """For another library's module that computes its buffers as it is built. Only its parameters go without storage."""
    dtype = torch.get_default_dtype()

    def hollow(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device="meta"))

    with building("cpu", torch.float32), register_module_parameter_registration_hook(hollow):
        yield
