"""Makes a launch of a Triton kernel compile it for a GPU that is not there, and execute its PTX if asked."""

from contextlib import contextmanager
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tests.kernels.ptx.launch import launch


class AbsentGpu:
    """Stands in for Triton's driver, as far as compiling needs one."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton keeps the kernels of each device apart.

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiling_for(architecture, schedule=None, edit=lambda ptx: ptx):
    """Yield a set that collects each compiled kernel that is launched.

    With a schedule, a launch also executes the kernel's PTX, as `edit` changes it. Without one, it writes no results.
    """
    kernels, compile_or_run = set(), JITFunction.run

    def run(function, *args, grid, warmup, **kwargs):
        kernel = compile_or_run(function, *args, grid=grid, warmup=True, **kwargs)
        kernels.add(kernel)
        if schedule:
            given = dict(zip(function.arg_names, args, strict=False)) | kwargs
            arguments = [given[name] for name, type in kernel.src.signature.items() if type != "constexpr"]
            ptx = edit(kernel.asm["ptx"])
            launch(ptx, grid, arguments, kernel.metadata.num_warps, kernel.metadata.shared, schedule)

    with mock.patch.object(driver, "_active", AbsentGpu(architecture)), mock.patch.object(JITFunction, "run", run):
        yield kernels
