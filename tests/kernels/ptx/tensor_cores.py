"""Instructions that multiply matrices of 16-bit floats, and those that load and store such matrices.

A matrix in registers is made of 8 x 8 blocks. Each lane has two neighbouring values of a block, in reading order: lane
0 has the first two of row 0, and lane 4 the first two of row 1. Two 16-bit values share a register, and two float32
sums take one each. A matrix of 16 rows lists its blocks by columns: top left, bottom left, then the next to the right.
"""

import numpy as np

from tests.kernels.ptx.errors import UnsupportedInstruction
from tests.kernels.ptx.formats import decode, encode
from tests.kernels.ptx.parsing import elements
from tests.kernels.ptx.warp import WARP_SIZE

BLOCK = 8
ROWS = DEPTH = 16
"""In each instruction, a warp multiplies a matrix of these sizes by one that has `DEPTH` rows."""
WARPS_IN_GROUP = 4
SWIZZLE_BYTES = {1: 128, 2: 64, 3: 32}


def load_matrices(warp, instruction):
    """`ldmatrix` fills each register with a block. The first eight lanes give the addresses of the first one's rows."""
    destination, address = instruction.operands
    registers = elements(destination)
    row_addresses = warp.addresses(address, "shared")[: BLOCK * len(registers)]
    blocks = warp.memories["shared"].read(row_addresses, 2 * BLOCK).view(np.uint16)
    words = _transposed_if_asked(blocks, instruction).reshape(len(registers), -1).view(np.uint32)
    for register, bits in zip(registers, words.astype(np.uint64), strict=True):
        warp.write_bits(register, bits)


def store_matrices(warp, instruction):
    """`stmatrix` is the reverse of `ldmatrix`."""
    address, source = instruction.operands
    blocks = _read_registers(warp, elements(source)).astype(np.uint32).view(np.uint16)
    rows = _transposed_if_asked(blocks, instruction).reshape(-1, BLOCK).view(np.uint8)
    warp.memories["shared"].write(warp.addresses(address, "shared")[: len(rows)], rows)


def multiply(warp, instruction):
    """`mma` computes D = A B + C, with all four in one warp's registers. B is held transposed."""
    type = _input_type(instruction)
    d, a, b, c = map(elements, instruction.operands)
    left, right = _from_blocks(_read_blocks(warp, a, type)), np.hstack(_read_blocks(warp, b, type)).T
    _write_sums(warp, d, left @ right + _read_sums(warp, c))


def multiply_in_group(warp, instruction):
    """`wgmma`, new in sm_90, is asynchronous: it starts a product, commits a group of them, or waits for groups."""
    if "mma_async" in instruction.modifiers:
        _start_product(warp, instruction)
    elif "commit_group" in instruction.modifiers:
        warp.products.commit()
    elif "wait_group" in instruction.modifiers:
        warp.products.wait(int(instruction.operands[0], 0))


def _start_product(warp, instruction):
    """Four warps compute D = A B + D, and each has 16 of the rows. B is in shared memory, and A may be."""
    type, shared = _input_type(instruction), warp.memories["shared"]
    d, a, b, accumulate, _sign_of_a, _sign_of_b, *transposed = instruction.operands
    sums, accumulates = elements(d), warp.read(accumulate, "pred")[0]
    own_rows = ROWS * (warp.index % WARPS_IN_GROUP) + np.arange(ROWS)
    b_addresses = _described_addresses(warp, b, np.arange(2 * len(sums)), int(transposed[-1]))
    a_addresses = None if a.startswith("{") else _described_addresses(warp, a, own_rows, int(transposed[0]))
    a_in_registers = _from_blocks(_read_blocks(warp, elements(a), type)) if a_addresses is None else None

    def read_shared(addresses):
        return decode(shared.read(addresses, 2).view(np.uint16)[..., 0], type)

    def work():
        left = a_in_registers if a_addresses is None else read_shared(a_addresses)
        product = left @ read_shared(b_addresses).T
        _write_sums(warp, sums, product + _read_sums(warp, sums) if accumulates else product)

    warp.products.start(work)


def _described_addresses(warp, operand, rows, is_transposed):
    """Return the address of each value, as [rows, DEPTH], of the matrix in shared memory that a descriptor names."""
    descriptor = int(warp.read_bits(operand)[0])
    start, leading_stride, stride = (16 * ((descriptor >> bit) & 0x3FFF) for bit in (0, 16, 32))
    swizzle, base_offset = descriptor >> 62, (descriptor >> 49) & 7
    if swizzle not in SWIZZLE_BYTES or base_offset:
        raise UnsupportedInstruction("A matrix without a swizzle, or with a base offset, is not implemented")
    # The matrix is stored in lines of the swizzle's width, and each eight lines lie together.
    line_bytes = SWIZZLE_BYTES[swizzle]
    row, depth = rows[:, None], np.arange(DEPTH)
    line, place = (depth, row) if is_transposed else (row, depth)
    lines_along, byte = np.divmod(2 * place, line_bytes)
    addresses = start + (line // BLOCK) * stride + (line % BLOCK) * line_bytes + lines_along * leading_stride + byte
    # Swizzling reorders a line's 16-byte pieces by higher bits of the address, to spread a column over memory banks.
    return addresses ^ (16 * ((addresses // 128) % (line_bytes // 16)))


def _input_type(instruction):
    sum_type, input_type = instruction.types[:2]
    if sum_type != "f32" or input_type not in ("bf16", "f16"):
        raise UnsupportedInstruction("Only products of 16-bit floats, with float32 sums, are implemented")
    return input_type


def _transposed_if_asked(values, instruction):
    blocks = values.reshape(-1, BLOCK, BLOCK)
    return np.ascontiguousarray(blocks.swapaxes(1, 2)) if "trans" in instruction.modifiers else blocks


def _read_registers(warp, registers):
    return np.array([warp.read_bits(register) for register in registers])


def _read_blocks(warp, registers, type):
    halves = _read_registers(warp, registers).astype(np.uint32).view(np.uint16)
    return decode(halves, type).reshape(-1, BLOCK, BLOCK)


def _from_blocks(blocks):
    return blocks.reshape(-1, ROWS, BLOCK).swapaxes(0, 1).reshape(ROWS, -1)


def _read_sums(warp, registers):
    values = decode(_read_registers(warp, registers), "f32")
    return _from_blocks(values.reshape(-1, 2, WARP_SIZE).swapaxes(1, 2))


def _write_sums(warp, registers, matrix):
    blocks = matrix.reshape(ROWS, -1, BLOCK).swapaxes(0, 1)
    values = blocks.reshape(-1, WARP_SIZE, 2).swapaxes(1, 2).reshape(-1, WARP_SIZE)
    for register, bits in zip(registers, encode(values, "f32"), strict=True):
        warp.write_bits(register, bits)


HANDLERS = {"ldmatrix": load_matrices, "mma": multiply, "stmatrix": store_matrices, "wgmma": multiply_in_group}
