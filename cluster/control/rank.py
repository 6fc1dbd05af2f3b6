"""The actor that holds one rank. Ray starts and watches it; the steps run on a thread of their own."""

import contextlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import psutil
import ray

from shardline.cluster.control.messages import Endpoint, Heartbeat, Load, Place
from shardline.cluster.control.rank_output import own_output_files
from shardline.cluster.startup import collector_paused
from shardline.models.errors import SetupError, one_line
from shardline.workers.collectives.wire import Address, Listener
from shardline.workers.settings import EngineSettings
from shardline.workers.startup.progress import Progress

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
CAUSE_CHARACTERS = 600
GPU_STEP_SECONDS = 120.0
"""A collective that hangs inside a CUDA graph never times out by itself, and no healthy GPU step is this long."""


class RankCrash(RuntimeError):
    """A rank raised an error that no setting explains, so its traceback is worth showing."""


class Rank:
    def __init__(self) -> None:
        self._device = _own_device()
        self._host = ray.util.get_node_ip_address()
        # Unasked, gloo takes the address of the host's name and NCCL guesses, and other nodes often reach neither.
        for interface, addresses in psutil.net_if_addrs().items():
            if self._host in [each.address for each in addresses]:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        os.environ.setdefault("NCCL_DEBUG", "WARN")  # Otherwise its errors only say to run again with this.
        self._progress = Progress()
        self._threads = 1
        self._started: Future[Endpoint | None] = Future()
        self._failed = threading.Event()
        self._failure = RuntimeError()
        self._load: Callable[[], Load] = Load
        self._beats_in_step = 0
        """Counted in heartbeats, because a clock would go on while the host is paused."""

    def place(self) -> Place:
        node = ray.get_runtime_context().get_node_id()
        cores = next(each["Resources"].get("CPU", 1) for each in ray.nodes() if each["NodeID"] == node)
        born = psutil.Process().create_time()
        return Place(node, self._host, self._device, os.getpid(), born, int(cores), own_output_files())

    def lead(self) -> Address:
        self._listener = Listener(self._host)
        return self._listener.address

    def start(self, settings: EngineSettings, rank: int, leader: Address, threads: int) -> Endpoint | None:
        """Returns when the shard is loaded; on rank 0, with where the replica listens."""
        self._threads = threads
        node = ray.get_runtime_context().get_node_id()
        self._worker = threading.Thread(target=self._run, args=(settings, rank, leader, node), daemon=True)
        self._worker.start()
        return self._started.result()

    def heartbeat(self, threads: int) -> Heartbeat:
        """Waits a moment before it answers, so that a failure is reported as it happens."""
        self._threads = threads
        if self._failed.wait(HEARTBEAT_SECONDS):
            raise self._failure
        load = self._load()
        self._beats_in_step = self._beats_in_step + 1 if load.running else 0
        if self._device != "cpu" and self._beats_in_step * HEARTBEAT_SECONDS > GPU_STEP_SECONDS:
            raise SetupError(f"A step has not ended after {GPU_STEP_SECONDS:.0f} s.")
        return Heartbeat(load, self._progress.phase, self._progress.ticks, self._progress.downloaded)

    def print_stack(self) -> None:
        """Add to this rank's output where its start is waiting."""
        if frame := sys._current_frames().get(self._worker.ident or 0):
            print(
                "The start is at:",
                "".join(traceback.format_stack(frame, limit=8)),
                sep="\n",
                file=sys.stderr,
                flush=True,
            )

    def _run(self, settings: EngineSettings, rank: int, leader: Address, node: str) -> None:
        try:
            self._serve(settings, rank, leader, node)
        except BaseException as error:
            log.exception("Rank %d failed in the phase %r.", rank, self._progress.phase)
            if isinstance(error, SetupError):
                self._failure = SetupError(one_line(error))
            else:
                self._failure = RankCrash(f"{type(error).__name__}: {one_line(error)[:CAUSE_CHARACTERS]}")
            self._failed.set()
            if not self._started.done():
                self._started.set_exception(self._failure)

    def _serve(self, settings: EngineSettings, rank: int, leader: Address, node: str) -> None:
        # Imported here, because the controller imports this module and has no use for torch.
        with collector_paused():
            import torch

            from shardline.cluster.control.port import Port
            from shardline.workers.collectives.team import Team
            from shardline.workers.engine import Engine
            from shardline.workers.shard import Shard

            torch.set_num_threads(self._threads)
            team = Team.follow(leader, rank, settings.ranks) if rank else Team.lead(self._listener, settings.ranks)
            shard = Shard(settings, team, torch.device(self._device), node, self._progress)
        if rank:
            steps = shard.follow()
            self._started.set_result(None)
        else:
            port = Port(Engine(shard), self._host)
            steps, self._load = port.steps(), lambda: port.load
            self._started.set_result(
                Endpoint(port.address, shard.limits, settings.version, shard.describe(), shard.fallbacks.sentences())
            )
        for _ in steps:
            self._beats_in_step = 0
            if self._threads != torch.get_num_threads():
                torch.set_num_threads(self._threads)


def end_processes(places: list[Place]) -> None:
    """Kill ranks of this node, frozen or not, and wait until their memory is free."""
    processes = []
    for place in places:
        with contextlib.suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(place.pid)).create_time() == place.born:
                process.kill()
                processes.append(process)
    psutil.wait_procs(processes)


def _own_device() -> str:
    """Ranks see all their node's GPUs, as NCCL needs, so each finds its own among them."""
    if not (assigned := [str(gpu) for gpu in ray.get_gpu_ids()]):
        return "cpu"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"cuda:{visible.split(',').index(assigned[0]) if visible else assigned[0]}"


RankActor: Any = ray.remote(Rank)
