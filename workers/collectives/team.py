"""A replica's ranks find each other, and choose the collectives that suit where they are."""

import os
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import TCPStore

from shardline.models.errors import SetupError
from shardline.models.parallel.group import Group
from shardline.workers.collectives import shared_memory
from shardline.workers.collectives.distributed import DistributedGroup
from shardline.workers.collectives.pipeline import Pipe
from shardline.workers.collectives.symmetric import join_symmetric
from shardline.workers.collectives.wire import Address, Channel, Listener, pack
from shardline.workers.settings import EngineSettings
from shardline.workers.startup.fallbacks import Fallbacks

T = TypeVar("T")

TIMEOUT_SECONDS = 600.0
"""A last resort. A dead or frozen rank is noticed from outside, long before."""


class Team:
    """Channels from rank 0 to each of the others."""

    def __init__(self, rank: int, size: int, host: str, channels: list[Channel]) -> None:
        self.rank, self.size, self.host, self.channels = rank, size, host, channels

    @classmethod
    def lead(cls, listener: Listener, size: int) -> "Team":
        listener.socket.settimeout(TIMEOUT_SECONDS)
        with listener.socket:
            channels = [listener.accept() for _ in range(size - 1)]
        return cls(0, size, listener.address.host, sorted(channels, key=Channel.receive))

    @classmethod
    def follow(cls, leader: Address, rank: int, size: int) -> "Team":
        channel = Channel.connect(leader)
        channel.send(rank)
        return cls(rank, size, leader.host, [channel])

    def broadcast(self, message: Any) -> None:
        if self.channels:
            data = pack(message)
            for channel in self.channels:
                channel.socket.sendall(data)

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[T]
        if self.rank:
            self.channels[0].send(value)
            values = self.channels[0].receive()
        else:
            values = [value, *(channel.receive() for channel in self.channels)]
            self.broadcast(values)
        return values

    def agree(self, vote: bool) -> bool:
        return all(self.exchange(vote))

    def wait_for_all(self) -> None:
        """Wait until every rank has called this. Unlike a collective, it does not time out on a slow download."""
        self.exchange(None)

    def close(self) -> None:
        for channel in self.channels:
            channel.close()
        if self.size > 1 and dist.is_initialized():
            if dist.get_backend() == "nccl":
                dist.distributed_c10d._abort_process_group()  # Destroying it would wait for ranks that may be gone.
            else:
                dist.destroy_process_group()


def connect(
    team: Team, settings: EngineSettings, node: str, token: Tensor, fallbacks: Fallbacks
) -> tuple[Group, Pipe | None]:
    """Return this rank's tensor-parallel group and its pipe, each used once, so that a bad link fails the start.

    Ranks with equal `node` can share memory. `token` is like one token's hidden state.
    """
    tp, device = settings.tp, token.device
    places = team.exchange((node, str(device)))
    stages = [range(start, start + tp) for start in range(0, team.size, tp)]
    local = all(len({places[rank][0] for rank in stage}) == 1 for stage in stages)
    shares_memory = local and device.type == "cpu" and shared_memory.AVAILABLE
    # NCCL refuses two ranks on one GPU, and gloo cannot send from one.
    has_own_gpu = device.type == "cuda" and len(set(places)) == team.size
    if device.type == "cuda" and len(stages) > 1 and not has_own_gpu:
        raise SetupError("The ranks of a pipeline cannot share a GPU.")
    if len(stages) > 1 or (tp > 1 and not shares_memory):
        _start_distributed(team, "nccl" if has_own_gpu else "gloo")
    pipe = Pipe(team.rank, tp, len(stages), device) if len(stages) > 1 else None
    if tp == 1:
        return Group(), pipe
    if shares_memory:
        return _greeted(_share_memory(team, tp), device), pipe
    groups = [dist.new_group(list(stage)) for stage in stages]
    members = cast(dist.ProcessGroup, groups[team.rank // tp])
    group = _greeted(DistributedGroup(members), device)
    if has_own_gpu and local and settings.symmetric_memory:
        return join_symmetric(members, token, team.agree, fallbacks) or group, pipe
    return group, pipe


def _greeted(group: Group, device: torch.device) -> Group:
    """Run both collectives once, since NCCL sets up the links of each at its first use."""
    total = group.all_reduce(torch.ones(1, device=device))
    if group.all_gather(total, [1] * group.size).tolist() != [group.size] * group.size:
        raise RuntimeError(f"A sum over {group.transport} came out wrong.")
    return group


def _share_memory(team: Team, tp: int) -> Group:
    rank = team.rank % tp
    segment = shared_memory.create_segment(tp) if rank == 0 else None
    path = team.exchange(f"/proc/{os.getpid()}/fd/{segment}")[team.rank - rank]
    group = shared_memory.SharedMemoryGroup(rank, tp, path, TIMEOUT_SECONDS)
    team.wait_for_all()
    if segment is not None:
        os.close(segment)
    return group


def _start_distributed(team: Team, backend: str) -> None:
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    if team.rank == 0:
        # Left to itself, the store would listen on every interface.
        listener = Listener(team.host)
        port, descriptor = listener.address.port, listener.socket.detach()
        store = TCPStore(team.host, port, team.size, True, timeout, False, master_listen_fd=descriptor)
        team.exchange(port)
    else:
        store = TCPStore(team.host, team.exchange(0)[0], team.size, False, timeout)
    dist.init_process_group(backend, store=store, rank=team.rank, world_size=team.size, timeout=timeout)
