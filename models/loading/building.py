"""What a model may need while it is built without its weights, and once it has them.

PyTorch's default type and its module hooks belong to the whole process, which may be a user's. So building changes
neither, and works through function modes, which belong to one thread.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

FLOAT_FACTORIES = {
    torch.empty,
    torch.eye,
    torch.linspace,
    torch.logspace,
    torch.ones,
    torch.rand,
    torch.randn,
    torch.zeros,
}
"""These make floats unless they are given a type."""
INFERRING_FACTORIES = {torch.arange, torch.as_tensor, torch.full, torch.tensor}
"""These choose a type that suits their arguments."""


class Derived(nn.Module, ABC):
    """A module with constants that follow from its weights."""

    @abstractmethod
    def derive(self) -> None:
        """Called once, when the whole model is loaded and on its device."""


class Defaults(TorchFunctionMode):
    """Gives a device to each new tensor that names none, and a type to each new tensor of floats that names none."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in FLOAT_FACTORIES or func in INFERRING_FACTORIES:
            if kwargs.get("device") is None:
                kwargs["device"] = self.device
            if kwargs.get("dtype") is None and _takes_default_type(func, args, kwargs):
                kwargs["dtype"] = self.dtype
        return func(*args, **kwargs)


class Uninitialised(TorchFunctionMode):
    """Leaves tensors without storage unfilled, since PyTorch is slow to pretend to fill them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == nn.init.__name__ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


class HollowParameters(TorchFunctionMode):
    """Takes the storage from each parameter that is used, as one is when a module checks it to register it."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in args:
            if isinstance(argument, nn.Parameter) and not argument.is_meta:
                hollow = nn.Parameter(torch.empty(argument.shape, dtype=self.dtype, device="meta"))
                torch.utils.swap_tensors(argument, hollow)
        return func(*args, **kwargs or {})


@contextmanager
def building(device: str, dtype: torch.dtype) -> Iterator[None]:
    """Set the device and the type of this thread's new tensors that name neither.

    `torch.get_default_dtype` does not report that type. To learn it, look at a new tensor.
    """
    with Defaults(device, dtype), Uninitialised():
        yield


@contextmanager
def real_buffers() -> Iterator[None]:
    """For another library's module that computes its buffers as it is built. Only its parameters go without storage."""
    parameter_dtype = torch.empty(0).dtype
    with building("cpu", torch.float32), HollowParameters(parameter_dtype):
        yield


def _takes_default_type(factory: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if factory in FLOAT_FACTORIES:
        return True
    # Python's floats take it, but an array keeps its own type.
    copies_array = factory in (torch.tensor, torch.as_tensor) and hasattr(args[0] if args else kwargs["data"], "dtype")
    return not copies_array and factory(*args, **kwargs).is_floating_point()
