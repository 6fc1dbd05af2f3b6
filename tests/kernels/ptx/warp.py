"""The state of one warp: its registers, where its lanes are in the kernel, and its unfinished asynchronous work."""

from collections import deque
from functools import cache

import numpy as np

from tests.kernels.ptx.formats import decode, encode
from tests.kernels.ptx.memory import SHARED_START
from tests.kernels.ptx.parsing import split_address

WARP_SIZE = 32
LANE = np.arange(WARP_SIZE)
ALL_LANES = np.ones(WARP_SIZE, bool)
NO_LANES = ~ALL_LANES
UNSET = np.full(WARP_SIZE, 0xFFFF_FFFF, np.uint64)
"""What a register holds before it is written: NaN as a float, and out of bounds as an address."""


def in_every_lane(bits):
    return np.full(WARP_SIZE, bits % 2**64, np.uint64)


class Warp:
    def __init__(self, index, kernel, registers, memories, defers):
        self.index = index
        self.kernel = kernel
        self.registers = registers
        self.memories = memories
        """By the name of the space: `global` and `shared`."""
        self.copies = AsyncWork(defers)
        self.products = AsyncWork(defers)

        self.next_index = 0
        self.active = ALL_LANES
        """The lanes that will run the instruction at `next_index`."""
        self.parked = {}
        """The lanes that a branch sent elsewhere, by the index of the instruction at which they wait."""
        self.enabled = ALL_LANES
        """Those of the active lanes that pass the current instruction's guard. Only they are written."""

    def read_bits(self, operand):
        if operand in self.registers:
            return self.registers[operand]
        if operand.startswith("!"):
            return encode(self.read_bits(operand[1:]) == 0, "pred")
        return UNSET if operand.startswith("%") else _literal(operand)

    def read(self, operand, type):
        return decode(self.read_bits(operand), type)

    def write_bits(self, register, bits):
        if self.enabled is not ALL_LANES:
            bits = np.where(self.enabled, bits, self.registers.get(register, UNSET))
        self.registers[register] = bits

    def write(self, register, values, type):
        self.write_bits(register, encode(values, type))

    def addresses(self, operand, space):
        """Return each lane's value of an operand such as `[%rd1+8]`. Addresses in shared memory have 32 bits."""
        base, offset = split_address(operand)
        return self.read(base, "s32" if space == "shared" else "s64").astype(np.int64) + offset

    def park(self, lanes, index):
        """Set these lanes aside until their turn comes to go on from `index`."""
        self.parked[index] = self.parked.get(index, NO_LANES) | lanes
        self.active = self.active & ~lanes


class AsyncWork:
    """Work that a warp starts, commits in groups, and later waits for.

    A GPU may do it at any time between the start and the wait. This does it at one extreme or the other.
    """

    def __init__(self, defers):
        self._defers = defers
        self._uncommitted = []
        self._groups = deque()

    def start(self, work):
        if self._defers:
            self._uncommitted.append(work)
        else:
            work()

    def commit(self):
        self._groups.append(self._uncommitted)
        self._uncommitted = []

    def wait(self, groups_left_pending):
        while len(self._groups) > groups_left_pending:
            for work in self._groups.popleft():
                work()


@cache
def _literal(text):
    if text.startswith("global_smem"):  # This is Triton's name for the start of shared memory.
        return in_every_lane(SHARED_START + int(text.partition("+")[2] or 0))
    if text.startswith(("0f", "0F")):  # These are the bits of a float32.
        return in_every_lane(int(text[2:], 16))
    return in_every_lane(int(text.removesuffix("U"), 0))
