"""The table of opcodes, and the loop that runs a warp through a kernel.

A handler takes a `Warp` and an `Instruction`. To support another opcode, add a handler to the module of its kind.
"""

from tests.kernels.ptx import arithmetic, bitwise, control, exchange, tensor_cores, transfers
from tests.kernels.ptx.errors import UnsupportedInstruction
from tests.kernels.ptx.warp import ALL_LANES

HANDLERS = {
    **arithmetic.HANDLERS,
    **bitwise.HANDLERS,
    **control.HANDLERS,
    **exchange.HANDLERS,
    **tensor_cores.HANDLERS,
    **transfers.HANDLERS,
}


def check_opcodes(kernel):
    for instruction in kernel.instructions:
        if instruction.opcode not in HANDLERS:
            raise UnsupportedInstruction(
                f"The opcode `{instruction.opcode}` in `{instruction.text}` has no handler. Add one; see {__name__}."
            )


def run_to_barrier(warp):
    """Run the warp until it passes a barrier or ends, and return whether it has more to run."""
    while warp.parked or warp.active is ALL_LANES or warp.active.any():
        if warp.parked:
            control.choose_lanes(warp)
        instruction = warp.kernel.instructions[warp.next_index]
        warp.next_index += 1
        warp.enabled = warp.active
        if instruction.guard:
            lanes = warp.active & warp.read(instruction.guard, "pred")
            if not lanes.any():
                continue
            warp.enabled = ALL_LANES if lanes.all() else lanes
        try:
            HANDLERS[instruction.opcode](warp, instruction)
        except Exception as error:
            error.add_note(f"Warp {warp.index} was running `{instruction.text}`.")
            raise
        if control.is_barrier(instruction):
            return True
    return False
