"""Runs in a process in which launching a kernel compiles it for a GPU that is not there."""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from shardline.models import kernels
from shardline.models.kernels import products
from shardline.models.kernels.gpu.products import native
from shardline.models.loading.precision import Precision
from shardline.workers.execution.memory import rehearse
from shardline.workers.local import local_engine
from tests.kernels.trials import TRITON, Trials


class AbsentGpu:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0


def compile_calls(architecture, dtype, calls):
    """Each kernel that these trials launch, as its name, its shared memory and its PTX."""
    driver.set_active(AbsentGpu(architecture))
    compiled, run = {}, JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        assert kernel.asm["cubin"]
        compiled[kernel.hash] = kernel.name, kernel.metadata.shared, kernel.asm["ptx"]

    with mock.patch.object(JITFunction, "run", compile_only), torch.inference_mode():
        for name, arguments in calls:
            list(getattr(Trials("cpu", dtype), name)(*arguments))
    return list(compiled.values())


def variants(settings, rounds):
    """The variants of kernels that a rehearsal launches, and those that serving these rounds of requests does."""
    driver.set_active(AbsentGpu(89))  # For which nothing has been compiled, so every launch reaches the hook.
    launched = set()

    def note_and_skip(key, fn, **_):
        launched.add((fn.name, key))
        return True

    def both(ours, plain):
        def kernel(*arguments):
            ours(*arguments)
            return plain(*arguments)

        return kernel

    precision = Precision(torch.float32, lambda *packed: both(native(*packed), products.plain(*packed)))
    with (
        mock.patch.multiple(kernels, **{name: both(ours, getattr(kernels, name)) for name, ours in TRITON.items()}),
        mock.patch("shardline.workers.shard.choose_precision", return_value=precision),
        triton.knobs.runtime.scope(),
    ):
        triton.knobs.runtime.jit_cache_hook = note_and_skip
        with local_engine(settings) as engine:
            rehearse(engine.shard.model, engine.shard.limits, torch.empty(0))
            rehearsed, launched = launched, set()
            for requests in rounds:
                engine.generate(requests)
    return rehearsed, launched
