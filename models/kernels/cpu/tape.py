"""A CPU's answer to a CUDA graph: record a function's work once, then repeat it on the same memory.

Between two kernels a small model spends half as long in Python as in the kernel. A replay runs each stretch of kernels
in one call, and no model code, so whatever that code read from a tensor stays as it was recorded.
"""

import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardline.models.kernels.cpu.jit import barrier, integers, kernel
from shardline.models.kernels.cpu.lanes import instruction
from shardline.models.kernels.recording import current_tape

ALLOCATIONS = {"empty", "empty_like", "new_empty"}
READS_VALUES = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "bincount", "equal"}


class Tape(TorchDispatchMode):
    def __init__(self, forward: Callable[[], Tensor]) -> None:
        """Runs `forward`. Its result is overwritten by each replay."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._steps: list[Callable[[], object]] = []
        self._stretch = array("q")
        self._launches = 0
        self._reads_values = False
        self._kept: list[object] = []
        self._buffers: dict[int, Tensor] = {}
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)
        recording = current_tape.set(self)
        try:
            with self:
                self.result = forward()
        finally:
            current_tape.reset(recording)
        self._end_stretch()

    @property
    def is_worth_keeping(self) -> bool:
        """Other operations are no faster replayed, and each keeps its result's memory."""
        return not self._reads_values and len(self._steps) < self._launches

    def replay(self) -> Tensor:
        for step in self._steps:
            step()
        return self.result

    def add_launch(self, address: int, arguments: Sequence[int]) -> None:
        self._stretch.extend((address, len(arguments), *arguments))
        self._launches += 1

    def add_call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call, recording = partial(function, *args, **kwargs), current_tape.set(None)
        result = call()
        current_tape.reset(recording)
        self._end_stretch()
        given = _storages((args, kwargs))
        if _storages(result) <= given:
            self._steps.append(call)
        elif isinstance(result, Tensor):
            self._steps.append(lambda: result.copy_(call()))
        else:
            self._steps.append(lambda: torch._foreach_copy_(result, call()))
        return result

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if not current_tape.get():  # Part of a call that is recorded whole.
            return operation(*args, **kwargs)
        if name in ALLOCATIONS:
            return self._reused(operation(*args, **kwargs))
        self._reads_values |= name in READS_VALUES
        # What is declared a view may still copy, as `contiguous` does.
        if operation.is_view and (held := _storages(view := operation(*args, **kwargs))) <= _storages(args):
            if not held <= self._buffers.keys():
                self._kept.append(view)
            return view
        return self.add_call(operation, args, kwargs)

    def _reused(self, like: Tensor) -> Tensor:
        """Memory that an earlier layer has done with, which is still in the processor's cache."""
        if not like.nbytes or not like.is_contiguous():
            self._kept.append(like)
            return like
        free = self._free[like.nbytes]
        buffer = free.pop() if free else torch.empty(like.nbytes, dtype=torch.uint8)
        self._buffers[buffer.data_ptr()] = buffer
        lease = buffer.numpy().view(np.uint8)
        weakref.finalize(lease, free.append, buffer)
        return torch.from_numpy(lease).view(like.dtype).view(like.shape)

    def _end_stretch(self) -> None:
        if self._stretch:
            self._kept.append(self._stretch)
            self._steps.append(partial(_run_stretch, True, *self._stretch.buffer_info()))
            self._stretch = array("q")


def _storages(values: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tree_leaves(values) if isinstance(each, Tensor)}


@intrinsic
def _call(_: Any, address: Any, arguments: Any) -> Any:
    def emit(builder: Any, address: Any, arguments: Any) -> None:
        builder.call(
            builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [arguments.type]).as_pointer()), [arguments]
        )

    return instruction(types.void(types.int64, arguments), emit)


@kernel
def _run_stretch(arguments: Any) -> None:
    """A stretch has, for each launch, the kernel's address, the number of its arguments, and those."""
    at, length = carray(arguments, 2)
    end = at + 8 * length
    while at < end:
        _call(integers(at)[0], integers(at + 16))
        barrier()
        at += 16 + 8 * integers(at)[1]
