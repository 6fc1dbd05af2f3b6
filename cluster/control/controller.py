"""The actor that holds the declared state, reconciles towards it, and publishes the routing table."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from shardline.cluster.config import ModelSpec
from shardline.cluster.control import store
from shardline.cluster.control.deployment import Deployment
from shardline.cluster.control.messages import Place, Routing
from shardline.cluster.control.replica import PREFIX, Replica
from shardline.cluster.control.status import model_status
from shardline.models.contract.prompt import Adapter
from shardline.models.errors import SetupError
from shardline.protos import admin_pb2

NAME = "controller"
TICK_SECONDS = 1.0
REPORT_SECONDS = 10.0
"""How long a gateway's count of its requests is believed."""
UNLOAD_SECONDS = 120.0

Table = dict[str, Routing]


class Controller:
    def __init__(self, can_grow: bool) -> None:
        self._can_grow = can_grow
        self._deployments: dict[str, Deployment] = {}
        self._unloading: set[Deployment] = set()
        self._reports: dict[str, tuple[float, dict[str, int]]] = {}
        self._table: Table = {}
        self._version = uuid.uuid4().hex
        self._changed = asyncio.Event()
        self._saved: object = None

        state = store.restore()
        self._configured = state.configured
        for saved in state.models:
            deployment = self._deploy(saved.spec)
            deployment.proven, deployment.restarts = saved.proven, saved.restarts
            deployment.wanted = max(deployment.wanted, len(saved.replicas))
            for replica in saved.replicas:
                deployment.adopt(replica)
        self._remove_strays({replica.id for saved in state.models for replica in saved.replicas})
        self._publish()
        self._ticker = asyncio.create_task(self._tick())

    async def apply(self, specs: tuple[ModelSpec, ...]) -> None:
        """Apply what changed since the last config, so that a gateway's restart does not undo what Admin did."""
        before, self._configured = self._configured, {spec.name: spec for spec in specs}
        for spec in specs:
            if before.get(spec.name) != spec:
                self._deploy(spec).declare(spec)
        for name in before.keys() - self._configured.keys():
            self._withdraw(name)
        self._publish()

    async def load(self, spec: ModelSpec) -> admin_pb2.ModelStatus:
        self._check_names(spec)
        before = self._deployments[spec.name].spec if spec.name in self._deployments else None
        if before and before.model != spec.model:
            raise SetupError(f"The name {spec.name!r} serves another checkpoint; unload it first.")
        deployment = self._deploy(spec)
        failures = deployment.failed_starts
        deployment.declare(spec)
        await self._until(lambda: deployment.is_settled or deployment.is_closed or deployment.failed_starts > failures)
        if deployment.is_closed:
            raise SetupError(f"{spec.name!r} was unloaded before it was ready.")
        if deployment.failed_starts == failures:
            return model_status(deployment)
        if not before:
            await self.unload(spec.name)
        elif deployment.spec == spec:
            deployment.declare(before)
        elif deployment.spec == spec.with_adapters_of(deployment.spec):
            deployment.declare(before.with_adapters_of(deployment.spec))
        raise SetupError(deployment.last_error)

    async def scale(self, name: str, shape: dict[str, Any]) -> admin_pb2.ModelStatus:
        return await self.load(replace(self._declared(name).spec, **shape))

    async def set_adapter(self, model: str, name: str, adapter: Adapter | None) -> admin_pb2.ModelStatus:
        """Needs nothing of the replicas, so it neither waits for a change of shape nor is undone with one."""
        deployment = self._declared(model)
        self._check_names(spec := deployment.spec.with_adapter(name, adapter))
        deployment.spec = spec
        deployment.proven = deployment.proven and deployment.proven.with_adapter(name, adapter)
        self._publish()
        return model_status(deployment)

    async def unload(self, name: str) -> None:
        if removal := self._withdraw(name):
            await asyncio.shield(removal)

    async def status(self) -> list[admin_pb2.ModelStatus]:
        return [model_status(deployment) for _, deployment in sorted(self._deployments.items())]

    async def watch(self, known: str) -> tuple[str, Table | None]:
        """The routing table and its version, as soon as that is not `known`."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._until(lambda: self._version != known), REPORT_SECONDS)
        return self._version, None if self._version == known else self._table

    async def report(self, gateway: str, requests: dict[str, int]) -> None:
        self._reports[gateway] = time.monotonic(), requests
        if any(each.wanted == 0 and requests.get(name) for name, each in self._deployments.items()):
            self._reconcile()

    def _declared(self, name: str) -> Deployment:
        if name not in self._deployments:
            raise SetupError(f"{name!r} has been unloaded.")
        return self._deployments[name]

    def _check_names(self, spec: ModelSpec) -> None:
        for owner, other in self._deployments.items():
            if owner != spec.name and (taken := set(spec.names) & set(other.spec.names)):
                raise SetupError(f"The name {min(taken)!r} is taken by {owner!r} or an adapter of it; unload it first.")

    def _deploy(self, spec: ModelSpec) -> Deployment:
        if spec.name not in self._deployments:
            self._deployments[spec.name] = Deployment(spec, self._threads, self._can_grow, self._held, self._publish)
        return self._deployments[spec.name]

    def _withdraw(self, name: str) -> asyncio.Task[None] | None:
        if not (deployment := self._deployments.pop(name, None)):
            return None
        self._unloading.add(deployment)
        self._publish()
        return asyncio.create_task(self._drain(deployment))

    async def _drain(self, deployment: Deployment) -> None:
        """Gateways now refuse the model. Let the requests that they already hold end."""
        began, name = time.monotonic(), deployment.spec.name
        while deployment.routing.endpoints and time.monotonic() - began < UNLOAD_SECONDS:
            await asyncio.sleep(TICK_SECONDS / 4)
            if all(at > began and not requests.get(name) for at, requests in self._reports.values()):
                break
        await deployment.close()
        self._unloading.remove(deployment)
        self._publish()

    async def _tick(self) -> None:
        while True:
            self._reconcile()
            await asyncio.sleep(TICK_SECONDS)

    def _reconcile(self) -> None:
        fresh = time.monotonic() - REPORT_SECONDS
        self._reports = {gateway: report for gateway, report in self._reports.items() if report[0] > fresh}
        for name, deployment in self._deployments.items():
            deployment.requests = sum(requests.get(name, 0) for _, requests in self._reports.values())
            deployment.reconcile()

    def _publish(self) -> None:
        table = {name: deployment.routing for name, deployment in self._deployments.items()}
        if table != self._table:
            self._table, self._version = table, uuid.uuid4().hex
        if self._saved != (facts := (self._version, self._configured, [d.proven for d in self._deployments.values()])):
            models = [
                store.SavedModel(d.spec, d.proven, d.restarts, [r for r in d.replicas.values() if r.state == "ready"])
                for d in self._deployments.values()
            ]
            store.save(store.State(models, self._configured))
            self._saved = facts
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _held(self, resource: str) -> float:
        """Count what replicas hold. A model that is being unloaded is left out, so that a load waits for its room."""
        return sum(deployment.holds(resource) for deployment in self._deployments.values())

    def _threads(self, replica: Replica, place: Place) -> int:
        """A node's cores are divided among the ranks that have work, since spinning threads ruin each other."""
        if place.device != "cpu" or replica.spec.cores_per_rank:
            return replica.spec.cores_per_rank or 1
        others = (each for d in [*self._deployments.values(), *self._unloading] for each in d.replicas.values())
        busy = [replica, *(each for each in others if each is not replica and each.load.running)]
        return max(1, place.cores // sum(each.node == place.node for other in busy for each in other.places))

    @staticmethod
    def _remove_strays(adopted: set[str]) -> None:
        """Replicas that were starting or stopping when the last controller died."""
        for group in ray.util.placement_group_table().values():
            if group["name"].startswith(PREFIX) and group["name"] not in adopted and group["state"] != "REMOVED":
                ray.util.remove_placement_group(ray.util.get_placement_group(group["name"]))


def find_controller(can_grow: bool) -> Any:
    """The cluster's one controller, started if need be. Ray restarts it, and repeats the calls that it dropped."""
    options = {"name": NAME, "lifetime": "detached", "get_if_exists": True, "max_restarts": -1, "max_task_retries": -1}
    actor: Any = ray.remote(Controller)
    return actor.options(num_cpus=0, resources={"node:__internal_head__": 0.001}, **options).remote(can_grow)
