"""A tensor that says it is on a GPU, and keeps its values in a CPU tensor."""

import dataclasses

import torch

from tests.simulated_gpu.state import card

DEVICE_ADDRESSES = 2**40


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, index):
        card.hold(values.untyped_storage(), index)
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                values.shape,
                strides=values.stride(),
                storage_offset=values.storage_offset(),
                dtype=values.dtype,
                device=torch.device("cuda", index),
            )
        tensor.on_host = values
        return tensor

    def __init__(self, values, index):
        pass

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        from tests.simulated_gpu.dispatch import dispatch

        return dispatch(operation, args, kwargs or {})

    def __repr__(self):
        return f"GpuTensor({tuple(self.shape)}, {self.dtype}, {self.device})"

    def data_ptr(self):
        """Return an address that is aligned as the real one would be, since Triton specialises on that."""
        return DEVICE_ADDRESSES + self.storage_offset() * self.itemsize

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, **options):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        self.on_host = other.on_host
        torch._C.TensorBase.data.__set__(self, other)


def map_tensors(change, value):
    """Return nested arguments with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **map_tensors(change, vars(value)))
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def on_host(value):
    """Return nested arguments with each GPU tensor replaced by the CPU tensor that holds its values."""
    return map_tensors(lambda tensor: tensor.on_host if isinstance(tensor, GpuTensor) else tensor, value)


def pin(tensor):
    tensor.untyped_storage().is_simulated_pinned = True
    return tensor


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "is_simulated_pinned", False)
