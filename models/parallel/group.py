"""The collectives that layers need."""

from collections.abc import Sequence

from torch import Tensor


class Group:
    """A rank by itself. Subclasses join several, and give every one of them the same result, bit for bit."""

    transport = "nothing"
    """What carries the collectives, for the log."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks. The argument may be overwritten."""
        return tensor

    def all_gather(self, tensor: Tensor, sizes: Sequence[int], dim: int = -1) -> Tensor:
        """The ranks' tensors joined along `dim`, on which each has its entry in `sizes`."""
        return tensor
