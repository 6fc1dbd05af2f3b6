"""Collectives through torch.distributed: NCCL between GPUs, gloo otherwise."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.models.kernels.recording import replayed_whole
from shardline.models.parallel.group import Group


class DistributedGroup(Group):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), group.size())
        self._group = group
        self.uses_nccl = dist.get_backend(group) == "nccl"
        self.transport = "NCCL" if self.uses_nccl else "gloo"

    @replayed_whole
    def all_reduce(self, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous()
        dist.all_reduce(tensor, group=self._group)
        return tensor

    @replayed_whole
    def all_gather(self, tensor: Tensor, sizes: Sequence[int], dim: int = -1) -> Tensor:
        shape = list(tensor.shape)
        shape[dim] = max(sizes)
        padded = tensor.new_empty(shape)
        padded.narrow(dim, 0, sizes[self.rank]).copy_(tensor)
        parts = tensor.new_empty(self.size, *shape).unbind()
        dist.all_gather(list(parts), padded, group=self._group)
        return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def can_be_captured(group: Group) -> bool:
    """Whether a CUDA graph can hold the group's collectives. Gloo's run on the host."""
    return not isinstance(group, DistributedGroup) or group.uses_nccl
