"""Runs in a process whose Triton is the interpreter."""

from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from shardline.models import kernels
from shardline.models.kernels.gpu import TRITON, attention
from shardline.workers.local import local_engine
from tests.kernels.trials import Trials, assert_agree, random_calls

FORMATS = {
    tl.float32: (torch.float32, torch.uint32),
    tl.float16: (torch.float16, torch.uint16),
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
}


def convert_float(values, source, target, rounding):
    """The interpreter's own conversion drops the carry when it rounds up, so PyTorch's takes its place."""
    numbers = torch.frombuffer(bytearray(values.tobytes()), dtype=FORMATS[source][0])
    return numbers.to(FORMATS[target][0]).view(FORMATS[target][1]).numpy().reshape(values.shape)


def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Triton 3.6 makes a loop's bound with `int` of an array of one value, which newer NumPy refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._convert_float = convert_float
interpreter._patch_lang_tensor = patch_tensor
attention.DECODE_PROGRAMS = 12  # The interpreter runs them one by one.
np.seterr(divide="ignore", over="ignore")  # The logarithm of a min_p of 0, and exponentials that saturate.


def run(name, arguments, dtype, seed=0):
    assert_agree(getattr(Trials("cpu", dtype, seed), name)(*arguments))


def run_random(name, dtype, seed):
    calls = [arguments for each, arguments in random_calls(seed) if each == name]
    assert calls
    for arguments in calls:
        run(name, arguments, dtype, seed)


def run_split(programs):
    with mock.patch.object(attention, "DECODE_PROGRAMS", programs):
        run("attention", (3, 1, 64, None, False, 1), torch.float32)


def answer(settings, requests):
    """The tokens from an engine whose kernels are all Triton's."""
    with mock.patch.multiple(kernels, **TRITON), local_engine(settings) as engine:
        return engine.generate(requests)
