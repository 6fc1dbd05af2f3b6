"""Global and shared memory, which refuse any access that is out of bounds or misaligned."""

import numpy as np
import torch

from tests.kernels.ptx.errors import MemoryFault

SHARED_START = 1024
"""The address of a program's shared memory. A GPU keeps the first KiB for itself."""


class Memory:
    """An address space that is made of separate allocations. An access must lie wholly within one."""

    def __init__(self, name, allocations):
        self.name = name
        self.allocations = allocations
        """Arrays of bytes, by the address of their start."""

    def read(self, addresses, size):
        """Return a row of `size` bytes from each address."""
        allocation, indices = self._locate(addresses, size)
        return allocation[indices]

    def write(self, addresses, rows):
        """Write a row of bytes to each address."""
        allocation, indices = self._locate(addresses, rows.shape[-1])
        allocation[indices] = rows

    def _locate(self, addresses, size):
        if (addresses % size).any():
            raise MemoryFault(f"A misaligned access of {size} bytes to {self.name} memory")
        low, high = addresses.min(), addresses.max() + size
        for start, allocation in self.allocations.items():
            if start <= low and high <= start + len(allocation):
                return allocation, (addresses - start)[..., None] + np.arange(size)
        raise MemoryFault(f"An out-of-bounds access to {self.name} memory")


def global_memory(tensors):
    """The storage of these CPU tensors, at its true addresses, so that a kernel writes to the tensors themselves."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    allocations = {each.data_ptr(): torch.empty(0, dtype=torch.uint8).set_(each).numpy() for each in storages}
    return Memory("global", allocations)


def shared_memory(size):
    """All bits start set, which is NaN in every float format, so reading what was never written spoils the result."""
    return Memory("shared", {SHARED_START: np.full(size, 0xFF, np.uint8)})
