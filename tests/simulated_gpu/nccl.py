"""Stands in for NCCL and symmetric memory, with gloo between the ranks' processes."""

from functools import reduce
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory

from tests.simulated_gpu.state import card, thread
from tests.simulated_gpu.tensors import GpuTensor, on_host

gloo = SimpleNamespace(**vars(dist))
world = SimpleNamespace(backend=None)


def init_process_group(backend, **options):
    world.backend = backend
    gloo.init_process_group("gloo", **options)


def _queue(name, tensor, work):
    """NCCL queues its work like any kernel. Gloo copies to the host, so it waits and no graph can hold it."""
    if world.backend == "gloo":
        if isinstance(tensor, GpuTensor):
            card.sync(f"gloo's {name}")
    elif not isinstance(tensor, GpuTensor) or tensor.device.index != thread.device or not tensor.is_contiguous():
        raise RuntimeError(f"NCCL's {name} needs a contiguous tensor on this rank's GPU, not {tensor!r}.")
    card.count(name)
    card.queue(work)


def all_reduce(tensor, group):
    _queue("all_reduce", tensor, lambda: gloo.all_reduce(on_host(tensor), group=group))


def all_gather(parts, tensor, group):
    _queue("all_gather", tensor, lambda: gloo.all_gather(on_host(parts), on_host(tensor), group=group))


def isend(tensor, rank):
    sending = []
    _queue("send", tensor, lambda: sending.append(gloo.isend(on_host(tensor), rank)))
    return sending[0]


def recv(tensor, rank):
    _queue("receive", tensor, lambda: gloo.recv(on_host(tensor), rank))


def one_shot_all_reduce(shared, tensor, operation, group_name):
    assert operation == "sum"
    assert shared.shape == tensor.shape
    assert shared.dtype is tensor.dtype in (torch.bfloat16, torch.float32)
    assert tensor.nbytes % 16 == tensor.data_ptr() % 16 == 0
    group, total = dist.distributed_c10d._resolve_process_group(group_name), torch.empty_like(tensor.on_host)

    def add_in_rank_order():
        terms = [torch.empty_like(total) for _ in range(group.size())]
        gloo.all_gather(terms, tensor.on_host, group=group)
        total.copy_(reduce(torch.add, (term.float() for term in terms)))

    _queue("one-shot all_reduce", tensor, add_in_rank_order)
    return GpuTensor(total, tensor.device.index)


def _links(device_type, kind):
    return SimpleNamespace(matrix=[[card.machine.nvlink] * card.machine.gpus] * card.machine.gpus)


def install():
    vars(dist).update(
        init_process_group=init_process_group,
        get_backend=lambda group=None: world.backend,
        all_reduce=all_reduce,
        all_gather=all_gather,
        isend=isend,
        recv=recv,
    )
    dist.distributed_c10d._abort_process_group = gloo.destroy_process_group
    symmetric_memory.empty = torch.empty
    symmetric_memory.rendezvous = lambda buffer, group: None
    torch._C._distributed_c10d._detect_dma_connectivity = _links
