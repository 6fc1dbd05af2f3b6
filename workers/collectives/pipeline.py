"""Hands hidden states from one pipeline stage to the next."""

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor


class Pipe:
    """Each rank talks to the ranks at its own place in the stages before and after."""

    def __init__(self, rank: int, tp: int, stages: int, device: torch.device) -> None:
        """Every rank calls this at once. It passes one tensor down the pipeline, because a link between two ranks is
        set up at its first use, and one that cannot be must fail the start and not a request."""
        self._before, self._after, self._stages = rank - tp, rank + tp, stages
        self._sending: deque[dist.Work] = deque()
        greeting = torch.zeros(1, device=device)
        if self._before >= 0:
            self.receive(greeting)
        if self._after < tp * stages:
            self.send(greeting)
            self._sending.popleft().wait()
        greeting.item()  # On a GPU, the calls above only queue the work.

    def receive(self, into: Tensor) -> None:
        dist.recv(into, self._before)

    def send(self, tensor: Tensor) -> None:
        # Not waiting lets this stage start on its next batch.
        if work := dist.isend(tensor.contiguous(), self._after):
            self._sending.append(work)
        if len(self._sending) > self._stages:
            self._sending.popleft().wait()
