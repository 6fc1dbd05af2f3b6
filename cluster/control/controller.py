"""The actor that holds the declared state, reconciles towards it, and publishes the routing table."""

import asyncio
import contextlib
import logging
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from shardline.cluster.config import ModelSpec
from shardline.cluster.control import store
from shardline.cluster.control.deployment import Deployment
from shardline.cluster.control.journal import Journal
from shardline.cluster.control.messages import Entry, Place, Routing, Serving
from shardline.cluster.control.recovery import Declarations
from shardline.cluster.control.replica import PREFIX, Replica
from shardline.cluster.control.status import model_status
from shardline.cluster.waiting import Signal
from shardline.models.contract.prompt import Adapter
from shardline.models.errors import SetupError
from shardline.protos import admin_pb2

log = logging.getLogger(__name__)

NAME = "controller"
TICK_SECONDS = 1.0
REPORT_SECONDS = 10.0
"""How long a gateway's count of its requests is believed."""
HEARING_SECONDS = 3.0
"""How long a restarted controller gives the gateways to report."""
UNLOAD_SECONDS = 120.0

Table = dict[str, Routing]


class Controller:
    def __init__(self, can_grow: bool) -> None:
        self._can_grow = can_grow
        self._deployments: dict[str, Deployment] = {}
        self._unloading: set[Deployment] = set()
        self._reports: dict[str, tuple[float, dict[Serving, int]]] = {}
        self._awake_seconds = 0.0
        """A clock that only ticks advance, so that it stands still while the host is paused."""
        self._journal = Journal()
        control_log = logging.getLogger(__package__)
        control_log.addHandler(self._journal)
        control_log.setLevel(logging.INFO)
        self._table: Table = {}
        self._version = uuid.uuid4().hex
        self._changed = Signal()
        self._saved: object = None

        state = store.restore()
        self._configured, self._is_new = state.configured, state.is_new
        # Gateways of an earlier controller may hold requests that they have not yet reported to this one.
        self._unheard_until = 0 if state.is_new else HEARING_SECONDS
        if not state.is_new:
            log.warning("The controller has restarted, and takes up %d model(s).", len(state.models))
        for saved in state.models:
            deployment = self._deploy(saved.spec)
            deployment.id, deployment.proven, deployment.restarts = saved.id, saved.proven, saved.restarts
            deployment.wanted = max(deployment.wanted, sum(each.state == "ready" for each in saved.replicas))
            for replica in saved.replicas:
                deployment.adopt(replica)
        self._remove_strays({replica.id for saved in state.models for replica in saved.replicas})
        self._publish()
        self._ticker = asyncio.create_task(self._tick())

    async def apply(self, specs: tuple[ModelSpec, ...], recovered: Declarations | None = None) -> None:
        """Apply what changed since the last config, so that a gateway's restart neither undoes what Admin did nor
        moves a model to a newer version. A new Ray cluster first takes up what a gateway has `recovered`."""
        if recovered and self._is_new:
            log.warning(
                "This Ray cluster is new, so the %d model(s) of the last are declared.", len(recovered.declared)
            )
            self._configured = {spec.name: spec for spec in recovered.configured}
            for spec in recovered.declared:
                self._deploy(spec).declare(spec)
        self._is_new = False
        if specs:
            before, self._configured = self._configured, {spec.name: spec for spec in specs}
            for spec in specs:
                if spec.name not in before or replace(before[spec.name], version=spec.version) != spec:
                    self._deploy(spec).declare(spec)
            for name in before.keys() - self._configured.keys():
                self._withdraw(name)
        self._publish()

    async def load(self, spec: ModelSpec) -> admin_pb2.ModelStatus:
        return await self._change(spec, still_stands=lambda now: now == spec.with_adapters_of(now))

    async def scale(self, name: str, shape: dict[str, Any]) -> admin_pb2.ModelStatus:
        spec = replace(self._declared(name).spec, **shape)
        return await self._change(spec, still_stands=lambda now: shape.items() <= vars(now).items())

    async def _change(self, spec: ModelSpec, still_stands: Callable[[ModelSpec], bool]) -> admin_pb2.ModelStatus:
        """Declare a spec, and wait until it serves. A change that fails is undone, unless a later one overtook it."""
        self._check_names(spec)
        before = self._deployments[spec.name].spec if spec.name in self._deployments else None
        if before and before.model != spec.model:
            raise SetupError(f"The name {spec.name!r} serves another checkpoint; unload it first.")
        deployment = self._deploy(spec)
        failures = deployment.failed_starts

        def has_failed() -> bool:
            return deployment.failed_starts > failures

        deployment.declare(spec)
        await self._changed.until(
            lambda: deployment.is_settled or deployment.is_closed or has_failed() or not still_stands(deployment.spec)
        )
        if deployment.is_closed:
            raise SetupError(f"{spec.name!r} was unloaded before it was ready.")
        if not has_failed():
            if not still_stands(deployment.spec):
                raise SetupError(f"A later change to {spec.name!r} overtook this one before it was ready.")
            return model_status(deployment)
        if not before:
            await self.unload(spec.name)
        elif deployment.spec == spec:
            deployment.declare(before)
        elif deployment.spec == spec.with_adapters_of(deployment.spec):
            deployment.declare(before.with_adapters_of(deployment.spec))
        raise SetupError(deployment.last_error)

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
            await asyncio.wait_for(self._changed.until(lambda: self._version != known), REPORT_SECONDS)
        return self._version, None if self._version == known else self._table

    async def journal_end(self) -> int:
        return self._journal.latest

    async def journal(self, after: int) -> list[Entry]:
        """Return the log's entries after that one, as soon as there are any, or none after a while."""
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self._journal.after(after), REPORT_SECONDS)
        return []

    async def report(self, gateway: str, requests: dict[Serving, int]) -> None:
        """Take a gateway's counts. It lists each version that it may still send requests to, even with none."""
        self._reports[gateway] = self._awake_seconds, requests
        asleep = {each.id for each in self._deployments.values() if each.wanted == 0}
        if any(count and serving.deployment in asleep for serving, count in requests.items()):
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
        log.info("%s is unloaded, and stops when its requests end", name)
        self._unloading.add(deployment)
        self._publish()
        return asyncio.create_task(self._drain(deployment))

    async def _drain(self, deployment: Deployment) -> None:
        """Gateways now refuse the model. Let the requests that they already hold end."""
        began = self._awake_seconds
        while deployment.routing.endpoints and self._awake_seconds - began < UNLOAD_SECONDS:
            await asyncio.sleep(TICK_SECONDS / 4)
            requests = self._requests()
            if requests is not None and deployment.id not in {serving.deployment for serving in requests}:
                break
        await deployment.close()
        self._unloading.remove(deployment)
        self._publish()

    async def _tick(self) -> None:
        while True:
            self._reconcile()
            await asyncio.sleep(TICK_SECONDS)
            self._awake_seconds += TICK_SECONDS

    def _reconcile(self) -> None:
        requests = self._requests()
        for deployment in self._deployments.values():
            deployment.count_requests(requests)
            deployment.reconcile()

    def _requests(self) -> dict[Serving, int] | None:
        """Add up the reports of the gateways that still send any. Return None while some may be yet to be heard."""
        fresh = self._awake_seconds - REPORT_SECONDS
        self._reports = {gateway: report for gateway, report in self._reports.items() if report[0] > fresh}
        if self._awake_seconds < self._unheard_until:
            return None
        total: Counter[Serving] = Counter()
        for _, requests in self._reports.values():
            total.update(requests)
        return total

    def _publish(self) -> None:
        table = {name: deployment.routing for name, deployment in self._deployments.items()}
        if table != self._table:
            self._table, self._version = table, uuid.uuid4().hex
        self._changed.send()
        facts = self._version, self._configured, self._is_new, [each.proven for each in self._deployments.values()]
        if facts != self._saved:
            store.save(store.State(list(map(_as_saved, self._deployments.values())), self._configured, self._is_new))
            self._saved = facts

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


def _as_saved(deployment: Deployment) -> store.SavedModel:
    replicas = [each for each in deployment.replicas.values() if each.state in ("ready", "draining")]
    return store.SavedModel(deployment.id, deployment.spec, deployment.proven, deployment.restarts, replicas)


def find_controller(can_grow: bool) -> Any:
    """The cluster's one controller, started if need be. Ray restarts it, and repeats the calls that it dropped."""
    options = {"name": NAME, "lifetime": "detached", "get_if_exists": True, "max_restarts": -1, "max_task_retries": -1}
    actor: Any = ray.remote(Controller)
    return actor.options(num_cpus=0, resources={"node:__internal_head__": 0.001}, **options).remote(can_grow)
