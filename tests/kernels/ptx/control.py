"""Instructions that decide what a warp runs next."""

from tests.kernels.ptx.warp import ALL_LANES

COLLECTIVE = {"bar", "barrier", "ldmatrix", "mma", "redux", "shfl", "stmatrix", "wgmma"}
"""The opcodes that need all of a warp's lanes at once."""


def branch(warp, instruction):
    target = warp.kernel.labels[instruction.operands[0]]
    if (warp.enabled == warp.active).all():
        warp.next_index = target
    else:
        warp.park(warp.enabled, target)


def finish(warp, instruction):
    warp.active = warp.active & ~warp.enabled


def do_nothing(warp, instruction):
    """For hints, and for what orders a warp's own accesses: here, those already happen in order."""


def is_barrier(instruction):
    """Whether the warp must wait here for the program's other warps."""
    return instruction.opcode in ("bar", "barrier") and "warp" not in instruction.modifiers


def choose_lanes(warp):
    """Choose which lanes go on, after a branch has split the warp.

    The earliest go first, so that they catch up and join the others. Lanes at a collective instruction go last.
    """
    if warp.active.any():
        warp.park(warp.active, warp.next_index)
    instructions = warp.kernel.instructions
    warp.next_index = min(warp.parked, key=lambda index: (instructions[index].opcode in COLLECTIVE, index))
    lanes = warp.parked.pop(warp.next_index)
    warp.active = ALL_LANES if lanes.all() else lanes


HANDLERS = {
    "bar": do_nothing,
    "barrier": do_nothing,
    "bra": branch,
    "createpolicy": do_nothing,
    "fence": do_nothing,
    "ret": finish,
}
