"""One copy of a model, as the controller sees it. It starts, fails and stops as a whole."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from shardline.cluster.config import ModelSpec
from shardline.cluster.control.messages import Endpoint, Load, Place
from shardline.cluster.control.placement import Demand
from shardline.cluster.control.rank import RankActor, end_processes
from shardline.models.errors import SetupError

T = TypeVar("T")

PREFIX = "shardline-"
FROZEN_SECONDS = 10.0
"""A heartbeat is answered beside the step, however long that takes, so only a stopped or unreachable rank misses it."""
PLACING_SECONDS = 1.0
SEE_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
END_PROCESSES: Any = ray.remote(num_cpus=0, max_retries=0)(end_processes)

Threads = Callable[["Replica", Place], int]


@dataclass
class Replica:
    """Plain data, so that a restarted controller can read it back and adopt the living ranks."""

    spec: ModelSpec
    demand: Demand
    id: str = field(default_factory=lambda: PREFIX + uuid.uuid4().hex[:8])
    state: Literal["placing", "starting", "ready", "stopping"] = "placing"
    waiting_for: str = ""
    actor_names: list[str] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    endpoint: Endpoint | None = None
    load: Load = field(default_factory=Load)

    async def start(self, threads: Threads, on_wait: Callable[[Demand], None]) -> None:
        demand = self.demand
        group = ray.util.placement_group(demand.bundles, "PACK", self.id, "detached")
        while not await asyncio.to_thread(group.wait, PLACING_SECONDS):
            before, self.waiting_for = self.waiting_for, str(demand)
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
                runtime_env=SEE_ALL_GPUS if on_gpus else None,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index // demand.ranks_per_bundle),
            ).remote()
            for index in range(self.spec.ranks)
        }
        places = dict(zip(actors, await _each_rank(actor.place.remote() for actor in actors.values()), strict=True))
        # By node and GPU, so that a stage's ranks are neighbours.
        self.actor_names = sorted(actors, key=lambda name: (places[name].node, places[name].device))
        self.places = [places[name] for name in self.actor_names]
        ranks = [actors[name] for name in self.actor_names]
        (leader,) = await _each_rank([ranks[0].lead.remote()])
        starts = (
            rank.start.remote(self.spec, index, leader, threads(self, place))
            for index, (rank, place) in enumerate(zip(ranks, self.places, strict=True))
        )
        self.endpoint, *_ = await _each_rank(
            starts, unless=(self._watch_rank(index, threads) for index in range(len(ranks)))
        )
        self.state = "ready"

    async def watch(self, threads: Threads) -> None:
        """Raises SetupError with the cause, once a rank has died, failed or frozen."""
        await _each_rank(self._watch_rank(index, threads) for index in range(len(self.places)))

    async def stop(self) -> None:
        self.state = "stopping"
        # Ray would hand the GPUs on while a frozen rank still held their memory.
        kills = [
            END_PROCESSES.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(
                [place for place in self.places if place.node == node]
            )
            for node in {place.node for place in self.places}
        ]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*kills, return_exceptions=True), FROZEN_SECONDS)
        with contextlib.suppress(ValueError):
            ray.util.remove_placement_group(ray.util.get_placement_group(self.id))

    async def _watch_rank(self, index: int, threads: Threads) -> None:
        try:
            actor = ray.get_actor(self.actor_names[index])
        except ValueError:
            raise SetupError("Its process has ended.") from None
        while True:
            # Importing and loading can hold the interpreter for a long time on a busy node.
            patience = FROZEN_SECONDS if self.state == "ready" else 12 * FROZEN_SECONDS
            try:
                load: Load = await asyncio.wait_for(actor.heartbeat.remote(threads(self, self.places[index])), patience)
            except TimeoutError:
                raise SetupError(f"It has been frozen or unreachable for {patience:.0f} s.") from None
            if index == 0:
                self.load = load


async def _each_rank(calls: Iterable[Awaitable[T]], unless: Iterable[Awaitable[None]] = ()) -> list[T]:
    """One result for each rank, or the first failure. `unless` only ever fail, and are dropped when the calls end."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(_named(*each)) for each in enumerate(calls)]
    guards = [asyncio.ensure_future(_named(*each)) for each in enumerate(unless)]
    try:
        pending = {*tasks, *guards}
        while not all(task.done() for task in tasks):
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if errors := [error for task in done if (error := task.exception())]:
                raise errors[0]
        return [task.result() for task in tasks]
    finally:
        for task in [*tasks, *guards]:
            task.cancel()


async def _named(rank: int, call: Awaitable[T]) -> T:
    try:
        return await call
    except RayTaskError as error:
        cause = str(error.cause)
    except RayError:
        cause = "Its process has ended."
    except SetupError as error:
        cause = str(error)
    raise SetupError(f"Rank {rank}: {cause}")
