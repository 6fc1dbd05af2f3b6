"""One copy of a model, as the controller sees it. It starts, fails and stops as a whole."""

import asyncio
import contextlib
import logging
import textwrap
import uuid
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from shardline.cluster.config import ModelSpec
from shardline.cluster.control.messages import DOWNLOAD_LOGGER, Endpoint, Heartbeat, Load, Place
from shardline.cluster.control.placement import Demand
from shardline.cluster.control.rank import RankActor, end_processes
from shardline.cluster.control.rank_output import read_output
from shardline.cluster.waiting import unless, within
from shardline.models.errors import SetupError

T = TypeVar("T")

log, download_log = logging.getLogger(__name__), logging.getLogger(DOWNLOAD_LOGGER)

PREFIX = "shardline-"
FROZEN_SECONDS = 10.0
"""A heartbeat is answered beside the step, however long that takes, so only a stopped or unreachable rank misses it."""
PLACING_SECONDS = 1.0
LOOKS_PER_SECOND, DOWNLOAD_REPORT_SECONDS = 4, 5
# Ranks see all their node's GPUs, as NCCL needs. Unbuffered, C's output (NCCL's) reaches its file before a crash.
GPU_RANK_ENVIRONMENT = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "PYTHONUNBUFFERED": "1"}}
END_PROCESSES: Any = ray.remote(num_cpus=0, max_retries=0)(end_processes)
READ_OUTPUT: Any = ray.remote(num_cpus=0, max_retries=0)(read_output)

Threads = Callable[["Replica", Place], int]


class RankFailure(SetupError):
    def __init__(self, rank: int, cause: str, is_explained: bool) -> None:
        """If the cause is explained, it says what to mend, and the rank's output would add nothing."""
        super().__init__(f"Rank {rank}: {cause}")
        self.rank, self.is_explained = rank, is_explained


class StartStalled(Exception):
    """No rank has made progress for too long."""


@dataclass
class Replica:
    """Plain data, so that a restarted controller can read it back and adopt the living ranks."""

    spec: ModelSpec
    demand: Demand
    id: str = field(default_factory=lambda: PREFIX + uuid.uuid4().hex[:8])
    state: Literal["placing", "starting", "ready", "draining", "stopping"] = "placing"
    """A draining replica runs a version that takes no new requests, until its streams have ended."""
    waiting_for: str = ""
    actor_names: list[str] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    endpoint: Endpoint | None = None
    load: Load = field(default_factory=Load)
    heartbeats: dict[int, Heartbeat] = field(default_factory=dict)
    """Each rank's latest, while the replica starts."""

    @property
    def phases(self) -> str:
        """Say what the starting ranks are doing."""
        ranks: dict[str, list[str]] = {}
        for rank, heartbeat in sorted(self.heartbeats.items()):
            ranks.setdefault(heartbeat.phase, []).append(str(rank))
        if len(ranks) == 1:
            return next(iter(ranks))
        return "; ".join(f"{phase} (rank {', '.join(numbers)})" for phase, numbers in ranks.items())

    async def start(self, threads: Threads, on_wait: Callable[[Demand], None]) -> None:
        """Place and start the ranks. Raises SetupError with the cause, and below it what the ranks printed."""
        demand = self.demand
        group = ray.util.placement_group(demand.bundles, "PACK", self.id, "detached")
        while not await asyncio.to_thread(group.wait, PLACING_SECONDS):
            before, self.waiting_for = self.waiting_for, f"{demand.shortage(demand.reported_free)}."
            if self.waiting_for == before:  # Ray's count of what is free lags, so it is believed once it stands still.
                on_wait(demand)
        self.state, self.waiting_for = "starting", ""

        on_gpus = demand.resource == "GPU"
        actors = {
            (name := f"{self.id}/{index}"): RankActor.options(
                name=name,
                lifetime="detached",
                max_concurrency=4,
                num_cpus=0 if on_gpus else demand.per_rank,
                num_gpus=int(on_gpus),
                runtime_env=GPU_RANK_ENVIRONMENT if on_gpus else None,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index // demand.ranks_per_bundle),
            ).remote()
            for index in range(self.spec.ranks)
        }
        try:
            launches = _each_rank(actor.place.remote() for actor in actors.values())
            places = await within(self.spec.start_stall_seconds, launches)
        except TimeoutError:
            raise SetupError(f"Ray did not launch the ranks within {self.spec.start_stall_seconds} s.") from None
        # By node and GPU, so that a stage's ranks are neighbours.
        ordered = sorted(zip(actors, places, strict=True), key=lambda pair: (pair[1].node, pair[1].device))
        self.actor_names, self.places = [name for name, _ in ordered], [place for _, place in ordered]
        ranks = [actors[name] for name in self.actor_names]
        try:
            self.endpoint = await self._start_ranks(ranks, threads)
        except RankFailure as failure:
            if failure.is_explained:
                raise
            raise SetupError(f"{failure}{await self._output_of([failure.rank])}") from None
        except StartStalled:
            raise SetupError(await self._explain_stall(ranks)) from None
        self.state = "ready"

    async def watch(self, threads: Threads) -> None:
        """Raises SetupError with the cause, once a rank has died, failed or frozen."""
        await _each_rank(self._watch_rank(index, threads) for index in range(len(self.places)))

    async def stop(self) -> None:
        self.state = "stopping"
        # Ray would hand the GPUs on while a frozen rank still held their memory.
        await _best_effort(
            _on_node(END_PROCESSES, node).remote([place for place in self.places if place.node == node])
            for node in {place.node for place in self.places}
        )
        with contextlib.suppress(ValueError):
            ray.util.remove_placement_group(ray.util.get_placement_group(self.id))

    async def _start_ranks(self, ranks: list[Any], threads: Threads) -> Endpoint:
        async def start() -> Endpoint:
            (leader,) = await _each_rank([ranks[0].lead.remote()])
            endpoints: list[Endpoint] = await _each_rank(
                rank.start.remote(self.spec, index, leader, threads(self, place))
                for index, (rank, place) in enumerate(zip(ranks, self.places, strict=True))
            )
            return endpoints[0]

        return await unless(start(), self.watch(threads), self._watch_progress())

    async def _watch_progress(self) -> None:
        """Log the start's phases, and raise StartStalled once no rank has moved for too long.

        One rank may wait long for another's download. Time is counted in looks, which a paused host does not take.
        """
        ticks, phases, downloaded, looks, looks_at_rest = 0, "", (0, 0), 0, 0
        while looks_at_rest < self.spec.start_stall_seconds * LOOKS_PER_SECOND:
            await asyncio.sleep(1 / LOOKS_PER_SECOND)
            heartbeats, looks = self.heartbeats.values(), looks + 1
            latest = sum(heartbeat.ticks for heartbeat in heartbeats)
            ticks, looks_at_rest = latest, looks_at_rest + 1 if latest == ticks else 0
            if len(heartbeats) == len(self.places) and self.phases not in (phases, "ready"):
                phases = self.phases
                log.info("Replica %s of %s: %s", self.id, self.spec.name, phases)
            most = max((heartbeat.downloaded for heartbeat in heartbeats), default=downloaded)
            if most != downloaded and looks % (DOWNLOAD_REPORT_SECONDS * LOOKS_PER_SECOND) == 0:
                downloaded = most
                download_log.info("Downloading %s: %.1f of %.1f GB", self.spec.model, most[0] / 1e9, most[1] / 1e9)
        raise StartStalled

    async def _explain_stall(self, ranks: list[Any]) -> str:
        await _best_effort(rank.print_stack.remote() for rank in ranks)
        advice = "raise start_stall_seconds if it is only slow"
        if self.demand.resource == "GPU":
            advice += ", or try --no-symmetric-memory, --no-cuda-graphs or NCCL_P2P_DISABLE=1"
        cause = f"The start made no progress for {self.spec.start_stall_seconds} s while {self.phases or 'launching'}"
        return f"{cause}; {advice}.{await self._output_of(range(len(ranks)))}"

    async def _output_of(self, ranks: Sequence[int]) -> str:
        """Return what these ranks last printed, as lines to add to an error. Ranks that printed the same share them."""
        places = [self.places[rank] for rank in ranks]
        outputs = await _best_effort(_on_node(READ_OUTPUT, each.node).remote(each.output_files) for each in places)
        printers: dict[str, list[str]] = {}
        for rank, output in zip(ranks, outputs, strict=True):
            if output:
                printers.setdefault(output, []).append(str(rank))
        return "".join(
            f"\nThe last output of rank {', '.join(numbers)}:\n{textwrap.indent(output, '  ')}"
            for output, numbers in printers.items()
        )

    async def _watch_rank(self, index: int, threads: Threads) -> None:
        try:
            actor = ray.get_actor(self.actor_names[index])
        except ValueError:
            raise RayError from None
        while True:
            # Importing and loading can hold the interpreter for a long time on a busy node.
            patience = 12 * FROZEN_SECONDS if self.state == "starting" else FROZEN_SECONDS
            beat: Awaitable[Heartbeat] = actor.heartbeat.remote(threads(self, self.places[index]))
            try:
                heartbeat = await within(patience, beat)
            except TimeoutError:
                raise TimeoutError(f"It has been frozen or unreachable for {patience:.0f} s.") from None
            if self.state == "starting":
                self.heartbeats[index] = heartbeat
            if index == 0:
                self.load = heartbeat.load


def _on_node(task: Any, node: str) -> Any:
    return task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))


async def _best_effort(calls: Iterable[Awaitable[T]]) -> list[T | None]:
    """Return each call's result, or None for one that fails or takes long, as any call to a lost node does."""
    bounded = (within(FROZEN_SECONDS, call) for call in calls)
    results = await asyncio.gather(*bounded, return_exceptions=True)
    return [None if isinstance(result, BaseException) else result for result in results]


async def _each_rank(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Return one result for each rank, or raise RankFailure for the first that fails."""
    tasks = [asyncio.ensure_future(_named(rank, call)) for rank, call in enumerate(calls)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _named(rank: int, call: Awaitable[T]) -> T:
    try:
        return await call
    except RayTaskError as error:
        raise RankFailure(rank, str(error.cause), is_explained=isinstance(error.cause, SetupError)) from None
    except RayError:
        raise RankFailure(rank, "Its process has ended.", is_explained=False) from None
    except TimeoutError as error:
        raise RankFailure(rank, str(error), is_explained=False) from None
