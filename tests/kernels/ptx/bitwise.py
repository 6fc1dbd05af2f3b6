"""Instructions that rearrange the bits of a register, in each lane by itself."""

import numpy as np

from tests.kernels.ptx.arithmetic import elementwise
from tests.kernels.ptx.formats import width_of
from tests.kernels.ptx.parsing import elements


def move(warp, instruction):
    """`mov` copies a register, splits one into a vector, or joins a vector into one. The low part comes first."""
    destinations, sources = map(elements, instruction.operands)
    if len(destinations) == len(sources) == 1:
        warp.write_bits(destinations[0], warp.read_bits(sources[0]))
        return
    width = width_of(instruction.type) // max(len(destinations), len(sources))
    if len(destinations) > 1:
        whole = warp.read_bits(sources[0])
        for index, destination in enumerate(destinations):
            warp.write(destination, whole >> (index * width), f"b{width}")
    else:
        parts = [(warp.read_bits(source) % 2**width) << (index * width) for index, source in enumerate(sources)]
        warp.write_bits(destinations[0], sum(parts))


def shift(function):
    """Make the handler of a shift. In PTX as in NumPy, shifting by the width or more leaves only zeros, or the sign."""

    def handler(warp, instruction):
        destination, source, distance = instruction.operands
        values = warp.read(source, instruction.type)
        distances = np.minimum(warp.read(distance, "u32"), 64).astype(values.dtype)
        warp.write(destination, function(values, distances), instruction.type)

    return handler


def extract_field(warp, instruction):
    """`bfe` moves a run of bits to the top and back down, which extends the field's sign if the type has one."""
    destination, source, start, length = instruction.operands
    values = warp.read(source, instruction.type)
    starts, lengths = (warp.read(each, "u8").astype(values.dtype) for each in (start, length))
    spare = width_of(instruction.type) - lengths
    warp.write(destination, ((values >> starts) << spare) >> spare, instruction.type)


HANDLERS = {
    "and": elementwise(np.bitwise_and),
    "bfe": extract_field,
    "mov": move,
    "not": elementwise(np.invert),
    "or": elementwise(np.bitwise_or),
    "popc": elementwise(np.bitwise_count),
    "shl": shift(np.left_shift),
    "shr": shift(np.right_shift),
    "xor": elementwise(np.bitwise_xor),
}
