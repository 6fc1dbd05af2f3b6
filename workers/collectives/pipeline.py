"""Hands hidden states from one pipeline stage to the next."""

from collections import deque

import torch.distributed as dist
from torch import Tensor


class Pipe:
    """A stage with no neighbours, as in a rehearsal."""

    def receive(self, into: Tensor) -> None:
        into.zero_()

    def send(self, tensor: Tensor) -> None:
        pass


class DistributedPipe(Pipe):
    """Each rank talks to the ranks at its own place in the stages before and after."""

    def __init__(self, rank: int, tp: int, stages: int) -> None:
        self._before, self._after, self._stages = rank - tp, rank + tp, stages
        self._sending: deque[dist.Work] = deque()

    def receive(self, into: Tensor) -> None:
        dist.recv(into, self._before)

    def send(self, tensor: Tensor) -> None:
        # Not waiting lets this stage start on its next batch.
        if work := dist.isend(tensor.contiguous(), self._after):
            self._sending.append(work)
        if len(self._sending) > self._stages:
            self._sending.popleft().wait()
