"""Keeps one model's replicas as they were declared."""

import asyncio
import logging
import math
import time
import uuid
from collections import deque
from collections.abc import Callable

from shardline.cluster.config import ModelSpec
from shardline.cluster.control.messages import Routing, Serving
from shardline.cluster.control.placement import Demand
from shardline.cluster.control.replica import PLACING_SECONDS, Replica, Threads
from shardline.models.errors import SetupError

log = logging.getLogger(__name__)

HANDOVER_SECONDS = 1.0
"""For the gateways to move their streams off a replica before it stops."""
LONGEST_BACKOFF_SECONDS = 60.0
ROUNDING = 1e-6
FAILED_START = {"is_failed_start": True}
LEAVING = ("draining", "stopping")
STABLE_SECONDS = 60.0
"""A replica that fails sooner than this counts towards a crash loop."""


class Deployment:
    def __init__(
        self,
        spec: ModelSpec,
        threads: Threads,
        can_grow: bool,
        held: Callable[[str], float],
        on_change: Callable[[], None],
    ) -> None:
        """`can_grow` says whether nodes may join, so that a replica with no room should wait and not fail. `held`
        tells how much of a resource all the models' replicas hold and mean to keep."""
        self.id = uuid.uuid4().hex
        self.spec = spec
        self.proven: ModelSpec | None = None
        """The last declaration that served in full, to go back to."""
        self.replicas: dict[str, Replica] = {}
        self.wanted = spec.replicas
        self.requests = 0
        self.versions_in_use: set[str] | None = None
        """The versions for which some gateway may hold requests, once the gateways have been heard."""
        self.restarts = 0
        self.failed_starts = 0
        self.last_error = ""
        self.is_closed = False
        self._threads, self._can_grow, self._held, self._on_change = threads, can_grow, held, on_change
        self._demand = Demand.of(spec)
        self._lives: dict[str, asyncio.Task[None]] = {}
        self._retired: deque[str] = deque(maxlen=1024)
        self._start_error = ""
        self._waits_for_ray = 0
        self._backoff = 0.0
        self._next_start = 0.0
        self._needed_at = time.monotonic()

    @property
    def routing(self) -> Routing:
        ready = [each for each in self.replicas.values() if each.state == "ready"]
        reachable = (each for each in self.replicas.values() if each.state in ("ready", "draining"))
        is_starting = any(
            each.state in ("placing", "starting") and not each.waiting_for for each in self.replicas.values()
        )
        return Routing(
            self.spec,
            {each.id: each.endpoint for each in reachable if each.endpoint},
            frozenset(self._retired),
            "" if ready else self._start_error,
            self.id,
            self._version_for_new_requests,
            is_starting and not self.failed_starts,
        )

    @property
    def _version_for_new_requests(self) -> str:
        """Return the declared version, unless only an earlier one has a replica ready."""
        ready = [each.spec.version for each in self.replicas.values() if each.state == "ready"]
        return ready[-1] if ready and self.spec.version not in ready else self.spec.version

    @property
    def is_settled(self) -> bool:
        as_declared = all(each.state == "ready" and self._is_current(each) for each in self.replicas.values())
        return as_declared and len(self.replicas) == self.wanted

    def count_requests(self, requests: dict[Serving, int] | None) -> None:
        """Take the gateways' counts of their requests, or None if they have not had the time to report."""
        own = {version: count for (deployment, version), count in (requests or {}).items() if deployment == self.id}
        self.requests, self.versions_in_use = sum(own.values()), None if requests is None else set(own)

    def holds(self, resource: str) -> float:
        """Return how much of a resource the replicas have been given and are not giving back."""
        placed = (each for each in self.replicas.values() if each.state in ("starting", "ready"))
        return sum(each.demand.total for each in placed if each.demand.resource == resource)

    def declare(self, spec: ModelSpec) -> None:
        if self.proven and (changes := _changes(self.spec, spec)):
            log.info("%s changes: %s", spec.name, changes)
        self.spec, self._start_error, self._backoff, self._next_start = spec, "", 0, 0
        self.reconcile()

    def adopt(self, replica: Replica) -> None:
        self.replicas[replica.id] = replica
        self._lives[replica.id] = asyncio.create_task(self._live(replica))

    def reconcile(self) -> None:
        """Take one step towards the declaration. Called on every event, and every second.

        An error, such as a call to Ray that timed out, is logged and costs only this step.
        """
        try:
            if not self.is_closed:
                self._reconcile()
        except Exception:
            log.exception("%s could not be reconciled, and will be again.", self.spec.name)

    def _reconcile(self) -> None:
        self._autoscale()
        self._demand = Demand.of(self.spec)
        current, stale = self._by_shape()
        surplus = current[self.wanted :]
        # Old shapes serve until the new one has as many replicas ready.
        covered = sum(replica.state == "ready" for replica in current)
        serving = [replica for replica in stale if replica.state == "ready"][: max(0, self.wanted - covered)]
        for replica in [*surplus, *(replica for replica in stale if replica not in serving)]:
            self._retire(replica)
        self._stop_drained()
        if time.monotonic() >= self._next_start:
            for _ in range(self.wanted - len(current)):
                self.adopt(Replica(self.spec, self._demand))
        if self.is_settled:
            self.proven = self.spec
        self._on_change()

    async def close(self) -> None:
        self.is_closed = True
        for replica in self.replicas.values():
            self._stop(replica)
        await asyncio.gather(*self._lives.values(), return_exceptions=True)

    def _by_shape(self) -> tuple[list[Replica], list[Replica]]:
        """The replicas of the declared shape and the others, the ready ones first."""
        living = [replica for replica in self.replicas.values() if replica.state not in LEAVING]
        living.sort(key=lambda replica: replica.state != "ready")
        current = [replica for replica in living if self._is_current(replica)]
        return current, [replica for replica in living if replica not in current]

    def _is_current(self, replica: Replica) -> bool:
        """Nodes come and go, so a replica may have asked for what it would not ask for now."""
        if replica.spec.shape != self.spec.shape:
            return False
        if replica.state == "placing":
            return replica.demand == self._demand
        return not (replica.demand.resource == "CPU" and self._demand.resource == "GPU")

    def _autoscale(self) -> None:
        fewest, most, now = self.spec.replicas, self.spec.max_replicas or self.spec.replicas, time.monotonic()
        needed = min(max(math.ceil(self.requests / self.spec.requests_per_replica), fewest), most)
        if needed >= min(self.wanted, most) or now - self._needed_at > self.spec.scale_down_seconds:
            if needed != self.wanted and self.spec.max_replicas:
                log.info(
                    "%s scales from %d to %d replicas, for %d requests",
                    self.spec.name,
                    self.wanted,
                    needed,
                    self.requests,
                )
            self.wanted, self._needed_at = needed, now
        self.wanted = min(self.wanted, most)

    def _retire(self, replica: Replica) -> None:
        """Take a replica out of service. Its streams move to another, unless those run another version."""
        if replica.state == "ready" and replica.spec.version != self.spec.version:
            replica.state = "draining"
            log.info(
                "Replica %s of %s runs an earlier version, and stops when its streams end", replica.id, self.spec.name
            )
        else:
            self._stop(replica)

    def _stop_drained(self) -> None:
        for replica in self.replicas.values():
            version = replica.spec.version
            has_heirs = any(each.state == "ready" and each.spec.version == version for each in self.replicas.values())
            is_unused = self.versions_in_use is not None and version not in self.versions_in_use
            if replica.state == "draining" and (is_unused or has_heirs or version == self.spec.version):
                self._stop(replica)

    def _stop(self, replica: Replica) -> None:
        if replica.state != "stopping":
            if replica.endpoint:
                log.info("Replica %s of %s stops", replica.id, self.spec.name)
            replica.state = "stopping"
            self._retired.append(replica.id)
            # A task that is cancelled before its first step would skip its own clean-up.
            asyncio.get_running_loop().call_soon(self._lives[replica.id].cancel)

    def _make_room(self, demand: Demand) -> None:
        """Retire an old shape that is in a waiting replica's way, or refuse the replica if it can never be placed."""
        stale = [replica for replica in self._by_shape()[1] if replica.demand.resource == demand.resource]
        needed = demand.total - sum(replica.demand.total for replica in stale) - ROUNDING
        if self._can_grow:
            free = demand.reported_free  # Other programs may be using this cluster too.
        else:
            # Our own count is exact, whereas Ray's still shows a replica that has just stopped.
            free = demand.supply - self._held(demand.resource)
            if needed > free:
                raise SetupError(f"{demand.shortage(free)}; {demand.way_out}.")
        # The old shape gives way only if that is what makes room, or else the model would stop for nothing.
        is_stopping = any(replica.state in LEAVING for replica in self.replicas.values())
        will_fit = not self._can_grow and demand.total - ROUNDING <= free
        self._waits_for_ray = self._waits_for_ray + 1 if will_fit and not is_stopping else 0
        if self._waits_for_ray * PLACING_SECONDS > self.spec.start_stall_seconds:
            self._waits_for_ray = 0
            raise SetupError(
                f"Ray has not placed the replica in {self.spec.start_stall_seconds} s, though it has room."
            )
        if stale and needed <= free and not is_stopping and not will_fit:
            self._retire(stale[-1])
            self._on_change()

    async def _live(self, replica: Replica) -> None:
        ready_at = None
        try:
            if not replica.endpoint:
                await replica.start(self._threads, self._make_room)
            ready_at, self._start_error, self._waits_for_ray = time.monotonic(), "", 0
            self.reconcile()
            await replica.watch(self._threads)
        except asyncio.CancelledError:
            replica.state = "stopping"
            await asyncio.sleep(HANDOVER_SECONDS if ready_at else 0)
        except Exception as error:
            replica.state = "stopping"
            self._record(replica, str(error), ready_at)
            self.reconcile()
        try:
            await asyncio.shield(replica.stop())
        except asyncio.CancelledError:
            pass
        except Exception:
            log.exception("Replica %s of %s could not be cleared away.", replica.id, self.spec.name)
        del self.replicas[replica.id], self._lives[replica.id]
        self.reconcile()

    def _record(self, replica: Replica, cause: str, ready_at: float | None) -> None:
        now, self.last_error = time.monotonic(), cause
        if ready_at is None:
            log.error("Replica %s of %s could not start. %s", replica.id, self.spec.name, cause, extra=FAILED_START)
            self.failed_starts += 1
            if self.proven and self.proven.shape != replica.spec.shape == self.spec.shape:
                self.declare(self.proven)
                return
            self._start_error = cause
        else:
            log.warning("Replica %s of %s died, and will be replaced. %s", replica.id, self.spec.name, cause)
            self.restarts += 1
            if now - ready_at > STABLE_SECONDS:
                self._backoff = 0
        self._next_start = now + self._backoff
        self._backoff = min(max(1, 2 * self._backoff), LONGEST_BACKOFF_SECONDS)


def _changes(before: ModelSpec, after: ModelSpec) -> str:
    old, new = vars(before), vars(after)
    return ", ".join(f"{key} from {old[key]!r} to {new[key]!r}" for key in old if old[key] != new[key])
