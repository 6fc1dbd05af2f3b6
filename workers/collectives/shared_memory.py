"""Collectives between CPU ranks of one host, some thirty times quicker than gloo at the sizes of a decode step."""

import ctypes
import math
import mmap
import os
import platform
import sys
import time
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from shardline.models.kernels.recording import replayed_whole
from shardline.models.parallel.group import Group

SLOT_BYTES = 8 * 2**20
COUNTER_STRIDE = 16  # In 8-byte words: each rank's counter has its cache lines to itself.
SPIN_SECONDS = 0.002

# Python has no memory fence. Only x86 promises that a rank which sees a counter also sees the data written before it.
AVAILABLE = sys.platform == "linux" and platform.machine() == "x86_64"


def create_segment(ranks: int) -> int:
    """A descriptor of memory that has no name, so nothing is left behind however the ranks end."""
    # Conda's Python is built without os.memfd_create. 1 is MFD_CLOEXEC.
    descriptor: int = ctypes.CDLL(None).memfd_create(b"shardline-collectives", 1)
    os.ftruncate(descriptor, ranks * (8 * COUNTER_STRIDE + 2 * SLOT_BYTES))
    return descriptor


class SharedMemoryGroup(Group):
    """Each rank writes its slot, raises its counter, and reads all the slots once every counter has caught up.

    Rounds alternate between two sets of slots. A rank can be only one round ahead, so it never overwrites a slot
    that another still reads.
    """

    transport = "shared memory"

    def __init__(self, rank: int, size: int, path: str, timeout: float) -> None:
        super().__init__(rank, size)
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        header = size * 8 * COUNTER_STRIDE
        self._counters = memoryview(memory)[:header].cast("q")[::COUNTER_STRIDE]
        self._slots = torch.frombuffer(memory, dtype=torch.uint8, offset=header).view(2, size, SLOT_BYTES)
        self._round = 0
        self._timeout = timeout
        self._views = lru_cache(256)(self._make_views)

    @replayed_whole
    def all_reduce(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes > SLOT_BYTES:
            parts = tensor.flatten().split(SLOT_BYTES // tensor.itemsize)
            return torch.cat([self.all_reduce(part) for part in parts]).view(tensor.shape)
        # Adding in rank order gives every rank the same rounding.
        first, second, *rest = self._exchange(tensor, (tensor.shape,) * self.size)
        total = first + second
        for part in rest:
            total += part
        return total

    @replayed_whole
    def all_gather(self, tensor: Tensor, sizes: Sequence[int], dim: int = -1) -> Tensor:
        dim %= tensor.ndim
        shapes = tuple((*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]) for size in sizes)
        most = SLOT_BYTES // tensor.itemsize
        totals = [math.prod(shape) for shape in shapes]
        if max(totals) <= most:
            return torch.cat(self._exchange(tensor, shapes), dim)
        flat, wholes = tensor.flatten(), [tensor.new_empty(total) for total in totals]
        for start in range(0, max(totals), most):
            parts = [whole[start : start + most] for whole in wholes]
            received = self._exchange(flat[start : start + most], tuple(part.shape for part in parts))
            torch._foreach_copy_(parts, received)
        return torch.cat([whole.view(shape) for whole, shape in zip(wholes, shapes, strict=True)], dim)

    def _exchange(self, tensor: Tensor, shapes: tuple[tuple[int, ...], ...]) -> list[Tensor]:
        self._round += 1
        views = self._views(self._round % 2, tensor.dtype, shapes)
        views[self.rank].copy_(tensor)
        self._counters[self.rank] = self._round
        began = time.monotonic()
        while min(self._counters) < self._round:
            waited = time.monotonic() - began
            if waited < SPIN_SECONDS:
                os.sched_yield()  # The rank that we wait for may need this core.
            elif waited < self._timeout:
                time.sleep(min(waited / 50, 0.002))
            else:
                raise TimeoutError(f"Another rank did not reach a collective within {self._timeout:.0f} s.")
        return views

    def _make_views(self, parity: int, dtype: torch.dtype, shapes: tuple[tuple[int, ...], ...]) -> list[Tensor]:
        slots = self._slots[parity].view(dtype)
        return [slot[: math.prod(shape)].view(shape) for slot, shape in zip(slots, shapes, strict=True)]
