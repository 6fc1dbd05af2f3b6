"""Sends many small arrays to a GPU in one pinned copy, since each copy costs far more than its bytes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 16


def upload_all(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Does not wait for the work that is queued on the device."""
    tensors = [torch.from_numpy(array) for array in arrays]
    return tensors if device.type == "cpu" else copy_together(tensors, device)


def copy_together(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    *starts, size = accumulate((-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors), initial=0)

    def views(buffer: Tensor) -> list[Tensor]:
        return [
            buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts, tensors, strict=True)
        ]

    host = staging_buffer(size, torch.uint8, device)
    for view, tensor in zip(views(host), tensors, strict=True):
        view.copy_(tensor)
    return views(host.to(device, non_blocking=True))


def staging_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Take a new one for each copy: PyTorch reuses pinned memory only once the copies out of it have run."""
    return torch.empty(size, dtype=dtype, pin_memory=device.type == "cuda")
