"""Instructions that pass values among the lanes of a warp."""

import numpy as np

from tests.kernels.ptx.warp import LANE, WARP_SIZE

REDUCTIONS = {"add": np.sum, "max": np.max, "min": np.min}


def shuffle(warp, instruction):
    """`shfl` gives each lane another lane's value. A lane whose source is out of range keeps its own."""
    destination, source, lane_operand, range_operand, _ = instruction.operands
    mode = instruction.modifiers[1]
    given = warp.read(lane_operand, "s32") % WARP_SIZE
    # A warp may be cut into segments that shuffle apart. The mask has the bits of a lane that number its segment.
    packed = warp.read(range_operand, "s32")
    segment_mask, clamp = (packed >> 8) % WARP_SIZE, packed % WARP_SIZE
    segment_start = LANE & segment_mask
    limit = segment_start | (clamp & ~segment_mask)
    lanes = {"bfly": LANE ^ given, "up": LANE - given, "idx": segment_start | (given & ~segment_mask)}[mode]
    in_range = lanes >= limit if mode == "up" else lanes <= limit
    warp.write_bits(destination, warp.read_bits(source)[np.where(in_range, lanes, LANE)])


def reduce(warp, instruction):
    """`redux` gives every lane the sum, the largest or the least of all their values."""
    destination, source, _ = instruction.operands
    result = REDUCTIONS[instruction.modifiers[1]](warp.read(source, instruction.type))
    warp.write(destination, np.full(WARP_SIZE, result), instruction.type)


HANDLERS = {"redux": reduce, "shfl": shuffle}
