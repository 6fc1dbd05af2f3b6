"""Stands in for Triton's launches. The launching code runs and is checked, and the plain kernels give the values."""

import sys
from dataclasses import replace
from functools import wraps
from itertools import pairwise
from types import SimpleNamespace

import triton
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from shardline.models.kernels import PLAIN
from shardline.models.kernels.gpu import TRITON, products
from shardline.models.kernels.plain.products import to_fp8
from tests.simulated_gpu.state import card, thread
from tests.simulated_gpu.tensors import GpuTensor, on_host, tensors_in

LARGEST_GRID = (2**31 - 1, 65535, 65535)

bind_arguments = JITFunction.run
variants = set()
"""The variants that this start has launched, which a real GPU would have compiled."""


def launch(function, *args, grid, warmup, **kwargs):
    for tensor in tensors_in(args):
        if not isinstance(tensor, GpuTensor) or tensor.device.index != thread.device:
            raise ValueError(f"Pointer argument cannot be accessed from Triton, in {function.__name__}: {tensor!r}")
    assert all(0 <= size <= most for size, most in zip(grid, LARGEST_GRID, strict=False)), grid
    card.count("launch")
    card.count(function.__name__)
    bind_arguments(function, *args, grid=grid, warmup=True, **kwargs)


def note_variant(key, fn, **details):
    """Triton calls this before it compiles, and returning True makes it skip that."""
    if (fn.name, key) not in variants:
        assert not thread.is_in_step, f"a step would stall to compile {fn.name}: {key}"
        assert thread.captured is None, f"{fn.name} would be compiled inside a capture"
        variants.add((fn.name, key))
    return True


def attend(queries, cache, paging, *args, **kwargs):
    """Like the Triton kernel, take each sequence's length from the device, and read no further in its table."""
    lengths = [int(paging.end[start:stop].max()) for start, stop in pairwise(paging.starts.tolist())]
    return PLAIN["paged_attention"](queries, cache, replace(paging, lengths=lengths, memo={}), *args, **kwargs)


def with_values(launcher, plain):
    """Return a kernel that launches as `launcher` does, and whose results `plain` fills in."""

    @wraps(launcher)
    def kernel(*args, **kwargs):
        result = launcher(*args, **kwargs)
        outputs, inputs = tensors_in(on_host(result)), on_host(args)

        def fill():
            for output, values in zip(outputs, tensors_in(plain(*inputs, **kwargs)), strict=True):
                output.copy_(values)

        card.queue(fill)
        return result

    return kernel


def do_bench(work, *budgets, return_mode):
    """Run the work once, and return the time that the machine's description gives it."""
    before = card.counts["_gemv"]
    work()
    card.count("timing")
    times = card.machine.gemv_milliseconds
    return times[thread.device % len(times)] if card.counts["_gemv"] > before else 1.0


def install():
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", card.machine.sm, 32),
            get_current_device=lambda: card.machine.sm,
            get_current_stream=lambda device: 0,
        )
    )
    JITFunction.run = launch
    triton.knobs.runtime.jit_cache_hook = note_variant
    triton.testing.do_bench = do_bench
    # The fp8 product is this launch and a call of cuBLAS, so it runs as it is written.
    products.to_fp8 = with_values(products.to_fp8, to_fp8)
    for name in TRITON.keys() - {"fp8_matmul"}:
        TRITON[name] = with_values(TRITON[name], attend if name == "paged_attention" else PLAIN[name])
        setattr(sys.modules[TRITON[name].__module__], name, TRITON[name])
