"""Takes a GPU into use, or says in one sentence why it cannot be used and what to do."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from shardline.models.errors import SetupError, one_line

OLDEST_CAPABILITY = (8, 0)
OLDEST_DRIVERS = {"12": 525, "13": 580}
"""The NVIDIA driver that each major version of CUDA needs."""


def prepare_gpu(device: torch.device, needs_triton: bool) -> None:
    """Make the GPU this thread's device. Ray counts any card as a GPU, so this is where an unusable one shows."""
    if torch.version.cuda is None:
        raise SetupError(
            f"PyTorch {torch.__version__} was built without CUDA; install a CUDA build of torch, or use --device cpu."
        )
    try:
        torch.cuda.set_device(device)
        _require_ampere(device)
        torch.ones(1, device=device).item()
    except SetupError:
        raise
    except RuntimeError as error:
        raise SetupError(_explain_cuda_error(error, torch.version.cuda)) from None
    if needs_triton:
        _require_triton()
    torch.backends.cudnn.allow_tf32 = False
    # cuDNN's attention builds a plan for each new shape, which would stall the step that first has that many images.
    torch.backends.cuda.enable_cudnn_sdp(False)


def _require_ampere(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < OLDEST_CAPABILITY:
        raise SetupError(
            f"The GPU ({torch.cuda.get_device_name(device)}) is sm_{major}{minor}, and Shardline needs sm_80 (Ampere) "
            "or later; use a newer card, or --device cpu."
        )


def _explain_cuda_error(error: RuntimeError, cuda_version: str) -> str:
    cause = one_line(error).partition(". ")[0].rstrip(".")
    if "driver" not in cause:
        return f"PyTorch {torch.__version__} cannot run on the GPU ({cause}); mend that, or use --device cpu."
    major = cuda_version.partition(".")[0]
    driver = f"NVIDIA driver {OLDEST_DRIVERS[major]} or later" if major in OLDEST_DRIVERS else "a newer NVIDIA driver"
    older_build = "" if major == "12" else " install a CUDA 12 build of torch,"
    return f"PyTorch {torch.__version__} needs {driver} ({cause}); update the driver,{older_build} or use --device cpu."


def _require_triton() -> None:
    """Check for Triton and for what it builds its launcher with, whose own errors do not say what to install."""
    if importlib.util.find_spec("triton") is None:
        lack = "Triton, which is not installed; install the version that torch asks for"
    elif not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        lack = "a C compiler, and none is on the PATH; install gcc"
    elif not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        lack = "Python.h, which is missing; install Python's headers (python3-dev)"
    else:
        return
    raise SetupError(f"The GPU kernels need {lack}, or run without them, slowly, with --no-triton-kernels.")
