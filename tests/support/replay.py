"""A CUDA graph's behaviour on a CPU: record a function's operations once, then repeat them on the same memory.

As in a graph, no Python runs at a replay, so anything that a model read on the host at the recording stays as it was.
"""

from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardline.models import kernels
from shardline.models.kernels.plain.attention import paged_attention
from shardline.workers.collectives.shared_memory import SharedMemoryGroup

WAITS_FOR_THE_DEVICE = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "bincount", "equal"}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.inside_a_kernel = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not self.inside_a_kernel:
            name = operation.overloadpacket.__name__
            masks = name.startswith("index") and any(_is_mask(index) for index in tree_leaves(args[1:2]))
            uploads = name == "lift_fresh" and args[0].ndim
            needs_the_host = name in WAITS_FOR_THE_DEVICE or masks or uploads
            assert not needs_the_host, f"a graph cannot hold {operation}"
        return self.whole(operation)(*args, **kwargs or {})

    def whole(self, function):
        """Record a call as one operation."""

        def recorded(*args, **kwargs):
            if self.inside_a_kernel:
                return function(*args, **kwargs)
            self.inside_a_kernel = True
            result = function(*args, **kwargs)
            self.inside_a_kernel = False
            self.calls.append((function, args, kwargs, result))
            return result

        return recorded

    def replay(self):
        for function, args, kwargs, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def _is_mask(index):
    return isinstance(index, torch.Tensor) and index.dtype == torch.bool


def _attend_by_tensors(queries, cache, paging, *args, **kwargs):
    """Like the GPU's kernel, this takes each sequence's length from the device, and reads no further in its table."""
    lengths = [int(paging.end[start:stop].max()) for start, stop in pairwise(paging.starts.tolist())]
    return paged_attention(queries, cache, replace(paging, lengths=lengths, memo={}), *args, **kwargs)


def record(forward):
    recording = Recording()
    # These read values on the host, which their counterparts on a GPU do not.
    opaque = [
        (kernels, "paged_attention", _attend_by_tensors),
        (kernels, "experts", kernels.experts),
        (SharedMemoryGroup, "all_reduce", SharedMemoryGroup.all_reduce),
        (SharedMemoryGroup, "all_gather", SharedMemoryGroup.all_gather),
    ]
    tolist = torch.Tensor.tolist

    def guarded_tolist(tensor):
        assert recording.inside_a_kernel, "a graph cannot hold tolist()"
        return tolist(tensor)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(kernels._on_cpu, clear=True))  # PyTorch cannot see what those do.
        for owner, name, function in opaque:
            stack.enter_context(mock.patch.object(owner, name, recording.whole(function)))
        # A model may take a shortcut on a CPU that it does not take on a GPU.
        is_cpu = property(lambda _: recording.inside_a_kernel)
        with mock.patch.multiple(torch.Tensor, tolist=guarded_tolist, is_cpu=is_cpu), recording:
            result = forward()

    def replay():
        recording.replay()
        return result

    return replay
