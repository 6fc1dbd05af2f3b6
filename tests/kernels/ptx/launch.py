"""Runs a kernel's grid of programs, one after another, on CPU tensors."""

from enum import Enum
from itertools import product

import numpy as np
import torch

from tests.kernels.ptx.formats import encode
from tests.kernels.ptx.instructions import check_opcodes, run_to_barrier
from tests.kernels.ptx.memory import global_memory, shared_memory
from tests.kernels.ptx.parsing import parse
from tests.kernels.ptx.warp import LANE, WARP_SIZE, Warp, in_every_lane

SCRATCH_POINTERS = (0, 0)
"""Triton adds these two parameters to every kernel, and ours use neither."""


class Schedule(Enum):
    """Two extremes of what a GPU may do. Each warp runs alone from one barrier to the next, so a kernel that lacks a
    barrier or a wait gives a wrong result under at least one."""

    EARLY = "Warps take turns from the first to the last, and asynchronous work is done as soon as it is started."
    LATE = "Warps take turns from the last to the first, and asynchronous work is not done until it is waited for."


def launch(ptx, grid, arguments, num_warps, shared_bytes, schedule):
    """Run the kernel. The arguments are tensors, integers and floats, without those that were compiled in."""
    kernel = parse(ptx)
    check_opcodes(kernel)
    grid = (*grid, 1, 1)[:3]
    parameters = dict(zip(kernel.parameters, map(_as_register, [*arguments, *SCRATCH_POINTERS]), strict=True))
    tensors = global_memory([argument for argument in arguments if torch.is_tensor(argument)])
    for program in product(*map(range, grid)):
        registers = parameters | _by_axis("%nctaid", grid) | _by_axis("%ctaid", program)
        memories = {"global": tensors, "shared": shared_memory(shared_bytes)}
        warps = [
            Warp(index, kernel, registers | _thread_ids(index), memories, defers=schedule is Schedule.LATE)
            for index in range(num_warps)
        ]
        _run_program(warps[::-1] if schedule is Schedule.LATE else warps)


@np.errstate(all="ignore")  # On a GPU, overflow and division by zero are not errors.
def _run_program(warps):
    while warps:
        warps = [warp for warp in warps if run_to_barrier(warp)]


def _as_register(argument):
    if isinstance(argument, float):
        return encode(np.full(WARP_SIZE, argument), "f32")
    return in_every_lane(argument.data_ptr() if torch.is_tensor(argument) else argument)


def _by_axis(name, values):
    return {f"{name}.{axis}": in_every_lane(value) for axis, value in zip("xyz", values, strict=True)}


def _thread_ids(warp_index):
    return {"%laneid": encode(LANE, "u32"), "%tid.x": encode(WARP_SIZE * warp_index + LANE, "u32")}
