"""Instructions that move data between registers, global memory and shared memory."""

import numpy as np

from tests.kernels.ptx.formats import INTEGERS, width_of
from tests.kernels.ptx.parsing import elements, split_address
from tests.kernels.ptx.warp import WARP_SIZE


def load(warp, instruction):
    destination, address, *_cache_policy = instruction.operands
    if "param" in instruction.modifiers:
        parameter, _ = split_address(address)
        warp.write(destination, warp.read(parameter, instruction.type), instruction.type)
        return
    registers, unit, space = elements(destination), _unit_of(instruction), _space_of(instruction)
    addresses = warp.addresses(address, space)[warp.enabled]
    values = np.zeros((WARP_SIZE, len(registers)), unit)
    values[warp.enabled] = warp.memories[space].read(addresses, len(registers) * unit.itemsize).view(unit)
    for register, column in zip(registers, values.T, strict=True):
        warp.write_bits(register, column.astype(np.uint64))


def store(warp, instruction):
    address, source = instruction.operands
    space = _space_of(instruction)
    values = np.stack([warp.read_bits(register) for register in elements(source)], 1).astype(_unit_of(instruction))
    warp.memories[space].write(warp.addresses(address, space)[warp.enabled], values[warp.enabled].view(np.uint8))


def copy_async(warp, instruction):
    """`cp.async` starts a copy from global to shared memory, commits those started as a group, or waits for groups."""
    if "commit_group" in instruction.modifiers:
        warp.copies.commit()
    elif "wait_group" in instruction.modifiers:
        warp.copies.wait(int(instruction.operands[0], 0))
    else:
        _start_copy(warp, *instruction.operands)


def _start_copy(warp, destination, source, size, size_to_read=None):
    """A lane writes `size` bytes. Those beyond `size_to_read` are zeros, which is how a masked load is copied."""
    rows = np.zeros((WARP_SIZE, int(size, 0)), np.uint8)
    sources, counts = warp.addresses(source, "global"), warp.read(size_to_read or size, "u32")
    reading = warp.enabled & (counts > 0)
    if reading.any():
        rows[reading] = warp.memories["global"].read(sources[reading], rows.shape[1])
        rows[np.arange(rows.shape[1]) >= counts[:, None]] = 0
    destinations, rows = warp.addresses(destination, "shared")[warp.enabled], rows[warp.enabled]
    warp.copies.start(lambda: warp.memories["shared"].write(destinations, rows))


def _space_of(instruction):
    return "shared" if "shared" in instruction.modifiers else "global"


def _unit_of(instruction):
    """Return the integer type of one element. Floats move as their bits."""
    return INTEGERS.get(instruction.type) or INTEGERS[f"b{width_of(instruction.type)}"]


HANDLERS = {"cp": copy_async, "ld": load, "st": store}
