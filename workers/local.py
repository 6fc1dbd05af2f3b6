"""An engine on this host without Ray, for benchmarks and tests. Rank 0 is the calling process."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from shardline.workers.collectives.team import Team
from shardline.workers.collectives.wire import Address, Listener
from shardline.workers.engine import Engine
from shardline.workers.settings import EngineSettings
from shardline.workers.shard import Shard

SLOW_IMPORTS = ["transformers.modeling_utils", "timm", "shardline.models.kernels.cpu"]


@contextmanager
def local_engine(settings: EngineSettings, devices: Sequence[str | torch.device] | None = None) -> Iterator[Engine]:
    """`devices` has one entry for each rank, and defaults to the CPU."""
    devices = devices or ["cpu"] * settings.ranks
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    all_threads = torch.get_num_threads()
    threads = max(1, all_threads // settings.ranks)
    listener = Listener("127.0.0.1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *SLOW_IMPORTS])
    followers = [
        context.Process(target=_follow, args=(settings, listener.address, rank, devices[rank], threads), daemon=True)
        for rank in range(1, settings.ranks)
    ]
    for follower in followers:
        follower.start()
    team = Team.lead(listener, settings.ranks)
    torch.set_num_threads(threads)
    shard = None
    try:
        shard = Shard(settings, team, torch.device(devices[0]))
        yield Engine(shard)
    finally:
        if shard:
            shard.runner.graphs = None  # NCCL does not close while a graph refers to it.
        for follower in followers:
            follower.kill()
            follower.join()
        team.close()
        torch.set_num_threads(all_threads)


def _follow(settings: EngineSettings, leader: Address, rank: int, device: str | torch.device, threads: int) -> None:
    torch.set_num_threads(threads)
    for _ in Shard(settings, Team.follow(leader, rank, settings.ranks), torch.device(device)).follow():
        pass
