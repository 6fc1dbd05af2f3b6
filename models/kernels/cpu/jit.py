"""Compiles kernels, and runs them on PyTorch's own threads. A second pool would spin against that one."""

import ctypes
import hashlib
import logging
from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from shardline.models.contract import blocks
from shardline.models.kernels import panels
from shardline.models.kernels.recording import current_tape

# Sums may be reordered, so that loops vectorise. Infinities keep their meaning.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}

_SOURCES = sorted([*Path(__file__).parent.glob("*.py"), Path(panels.__file__), Path(blocks.__file__)])
FINGERPRINT = hashlib.sha256(b"".join([panels.CAPABILITY.encode(), *map(Path.read_bytes, _SOURCES)])).hexdigest()[:12]
"""Of all that a kernel is made from. By itself, Numba's cache notices a change only in the kernel's own file."""

_openmp = ctypes.CDLL(torch._C.__file__)  # Symbols resolve to the OpenMP that PyTorch links.
_openmp.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
for _name in ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier"):
    llvmlite.binding.add_symbol(_name, ctypes.cast(getattr(_openmp, _name), ctypes.c_void_p).value)
thread_index: Any = types.ExternalFunction("omp_get_thread_num", types.int32())
thread_count: Any = types.ExternalFunction("omp_get_num_threads", types.int32())
barrier: Any = types.ExternalFunction("GOMP_barrier", types.void())

inlined: Callable[[Any], Any] = numba.njit(inline="always", **OPTIONS)
"""Such a function is compiled, and cached, only as part of each kernel that calls it."""


@inlined
def own_run(tasks: int) -> range:
    """This thread's share of the tasks, in one piece."""
    return range(tasks * thread_index() // thread_count(), tasks * (thread_index() + 1) // thread_count())


def kernel(function: Callable[[Any], None]) -> Callable[..., None]:
    """`function` gets a pointer to integer arguments, and each thread runs it. Call the result with whether the work
    is worth more than one thread, and then those integers."""
    function.__qualname__ += FINGERPRINT  # Numba names its cache files after this.
    address = _compile(function).address

    def launch(is_large: bool, *integers: int) -> None:
        arguments = array("q", integers)
        threads = torch.get_num_threads() if is_large else 1
        _openmp.GOMP_parallel(address, arguments.buffer_info()[0], threads, 0)
        if tape := current_tape.get():
            tape.add_launch(address, arguments)

    return launch


def _compile(function: Callable[[Any], None]) -> Any:
    """Compile through Numba's cache on disk, or without it if it has no writable folder, is full or is damaged."""
    signature = types.void(types.CPointer(types.int64))
    try:
        return numba.cfunc(signature, cache=True, **OPTIONS)(function)
    except Exception as error:  # If the cache is not the cause, the second attempt fails too.
        compiled = numba.cfunc(signature, **OPTIONS)(function)
        _warn_once(type(error).__name__)
        return compiled


@cache
def _warn_once(cause: str) -> None:
    logging.getLogger(__name__).warning(
        "Numba's cache cannot be used (%s), so each start compiles the CPU kernels. "
        "Set NUMBA_CACHE_DIR to a writable, empty folder.",
        cause,
    )


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def pointer(_: Any, address: Any) -> Any:
        result = types.CPointer(element)
        return result(types.int64), lambda context, builder, _, args: builder.inttoptr(
            args[0], context.get_value_type(result)
        )

    return pointer


floats = _pointer_to(types.float32)
integers = _pointer_to(types.int64)
int32s = _pointer_to(types.int32)
int16s = _pointer_to(types.int16)
int8s = _pointer_to(types.int8)
halves = _pointer_to(types.uint16)
"""Float16, which only `lanes` can read and write."""


def are_dense(*tensors: torch.Tensor) -> bool:
    """Whether `floats` reads them rightly."""
    for tensor in tensors:  # noqa: SIM110 (a generator would double the cost)
        if tensor.dtype is not torch.float32 or not tensor.is_contiguous():
            return False
    return True


def as_bits(value: float) -> int:
    """A float, to pass among the integers."""
    return array("i", array("f", [value]).tobytes())[0]


@intrinsic
def _from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(types.float32)
    )


@inlined
def from_bits(bits: int) -> Any:
    return _from_bits(np.int32(bits))


@intrinsic
def keep(_: Any, arrays: Any) -> Any:
    """Numba frees an array after its last use, and does not count uses of its address."""
    return types.void(arrays), lambda *_: None
