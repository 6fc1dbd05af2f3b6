"""Runs in a process in which launching a kernel compiles it for a GPU that is not there."""

from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tests.kernels.trials import Trials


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
