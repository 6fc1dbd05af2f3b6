"""The ways in which executing a kernel can fail."""


class MemoryFault(Exception):
    """The kernel made an access that is out of bounds or misaligned."""


class UnsupportedInstruction(Exception):
    """The kernel may be right, but it has an instruction that this package does not implement."""
