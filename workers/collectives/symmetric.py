"""Small all-reduces in one kernel, in which each GPU of a host reads the others' memory. NCCL does the rest."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.workers.collectives.distributed import DistributedGroup
from shardline.workers.startup.fallbacks import Fallbacks, GivenUp, require_agreement

TRAFFIC_BYTES = 2 * 2**20
"""Every rank reads every rank's tensor, which beats NCCL only while the sum of those is about this small."""
VECTOR_BYTES = 16
FAST_PATH = "symmetric memory"


class SymmetricGroup(DistributedGroup):
    """The kernel adds in rank order, so every rank gets the same bits."""

    def __init__(self, group: dist.ProcessGroup, buffer: Tensor) -> None:
        super().__init__(group)
        self.transport = "symmetric memory and NCCL"
        self._buffers = {dtype: buffer.view(dtype) for dtype in (torch.bfloat16, torch.float32)}

    def all_reduce(self, tensor: Tensor) -> Tensor:
        # The kernel takes no float16, which therefore travels as float32.
        buffer = self._buffers[torch.bfloat16 if tensor.dtype is torch.bfloat16 else torch.float32]
        if not 0 < tensor.numel() <= len(buffer) or tensor.nbytes % VECTOR_BYTES:
            return super().all_reduce(tensor)
        sent = tensor.contiguous().to(buffer.dtype)
        if sent.data_ptr() % VECTOR_BYTES:
            sent = sent.clone()
        shared = buffer[: sent.numel()].view(sent.shape)
        total: Tensor = torch.ops.symm_mem.one_shot_all_reduce_copy(shared, sent, "sum", self._group.group_name)
        return total.to(tensor.dtype)


def join_symmetric(
    group: dist.ProcessGroup, token: Tensor, agree: Callable[[bool], bool], fallbacks: Fallbacks
) -> SymmetricGroup | None:
    """Return a group that has passed its check, or None on every rank. Every rank of the replica calls this at once.

    `token` is like one token's hidden state. `agree` tells whether all the ranks voted yes.
    """
    # The kernel does not use multicast, and setting that up can hang when it fails on one rank.
    os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
    device, nccl = token.device, DistributedGroup(group)
    peers = nccl.all_gather(torch.tensor([device.index], device=device), [1] * group.size()).tolist()
    try:
        with fallbacks.trying(FAST_PATH):
            # These interfaces are private, so a PyTorch that lacks them must cost only the fast path.
            import torch.distributed._symmetric_memory as symmetric_memory
            from torch._C._autograd import DeviceType
            from torch._C._distributed_c10d import _detect_dma_connectivity  # type: ignore[attr-defined]

            links = _detect_dma_connectivity(DeviceType.CUDA, "nvlink").matrix
            has_nvlink = all(links[device.index][peer] for peer in peers if peer != device.index)
        # The kernel's barriers are atomics on the peers' memory, which NVLink has and PCIe may lack.
        if not agree(has_nvlink):
            return None
        size = TRAFFIC_BYTES // group.size() // VECTOR_BYTES * VECTOR_BYTES
        with fallbacks.trying(FAST_PATH):
            buffer = symmetric_memory.empty(size, dtype=torch.uint8, device=device)
        with fallbacks.trying(FAST_PATH):
            symmetric_memory.rendezvous(buffer, group)
        symmetric, generator = SymmetricGroup(group, buffer), torch.Generator(device).manual_seed(group.rank())
        for tokens in (1, max(1, size // (4 * token.numel()))):
            terms = token.new_empty(tokens, token.numel()).normal_(generator=generator)
            expected = nccl.all_reduce(terms.clone())
            with fallbacks.trying(FAST_PATH):
                require_agreement(symmetric.all_reduce(terms), expected)
    except GivenUp:
        return None
    return symmetric
