"""Small all-reduces in one kernel, in which each GPU of a host reads the others' memory. NCCL does the rest."""

import logging
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._autograd import DeviceType

from shardline.workers.collectives.distributed import DistributedGroup

TRAFFIC_BYTES = 2 * 2**20
"""Every rank reads every rank's tensor, which beats NCCL only while the sum of those is about this small."""
VECTOR_BYTES = 16

log = logging.getLogger(__name__)


class SymmetricGroup(DistributedGroup):
    """The kernel adds in rank order, so every rank gets the same bits."""

    def __init__(self, group: dist.ProcessGroup, buffer: Tensor) -> None:
        super().__init__(group)
        self._buffers = {dtype: buffer.view(dtype) for dtype in (torch.bfloat16, torch.float32)}

    def all_reduce(self, tensor: Tensor) -> Tensor:
        buffer = self._buffers.get(tensor.dtype)
        if buffer is None or not 0 < tensor.numel() <= len(buffer) or tensor.nbytes % VECTOR_BYTES:
            return super().all_reduce(tensor)
        tensor = tensor.contiguous()
        if tensor.data_ptr() % VECTOR_BYTES:
            tensor = tensor.clone()
        shared = buffer[: tensor.numel()].view(tensor.shape)
        total: Tensor = torch.ops.symm_mem.one_shot_all_reduce_copy(shared, tensor, "sum", self._group.group_name)
        return total


def join_symmetric(
    group: dist.ProcessGroup, device: torch.device, agree: Callable[[bool], bool]
) -> SymmetricGroup | None:
    """None on every rank unless it works on all of them. `agree` tells whether all voted yes."""
    import torch.distributed._symmetric_memory as symmetric_memory
    from torch._C._distributed_c10d import _detect_dma_connectivity  # type: ignore[attr-defined]

    def on_all(attempt: Callable[[], bool]) -> bool:
        try:
            worked = attempt()
        except RuntimeError as error:
            log.info("Symmetric memory is not available, so all-reduces use NCCL: %s", error)
            worked = False
        return agree(worked)

    buffer: Tensor

    def allocate() -> bool:
        nonlocal buffer
        size = TRAFFIC_BYTES // group.size() // VECTOR_BYTES * VECTOR_BYTES
        buffer = symmetric_memory.empty(size, dtype=torch.uint8, device=device)
        # The kernel's barriers are atomics on the peers' memory, which NVLink has and PCIe may lack.
        links = _detect_dma_connectivity(DeviceType.CUDA, "nvlink").matrix
        return all(links[device.index][peer] for peer in peers if peer != device.index)

    def adds_up() -> bool:
        ones = torch.ones(VECTOR_BYTES, device=device)
        return bool((SymmetricGroup(group, buffer).all_reduce(ones) == group.size()).all())

    # This is the group's first collective too, which starts NCCL before anything is measured or captured.
    peers = DistributedGroup(group).all_gather(torch.tensor([device.index], device=device), [1] * group.size()).tolist()
    if on_all(allocate) and on_all(lambda: bool(symmetric_memory.rendezvous(buffer, group))) and on_all(adds_up):
        return SymmetricGroup(group, buffer)
    return None
