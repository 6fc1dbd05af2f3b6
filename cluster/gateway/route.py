"""One model's replicas: which of them gets a request, and where a stream continues when its replica is lost."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Hashable
from contextlib import AsyncExitStack
from operator import attrgetter

from cachetools import LRUCache
from grpc import StatusCode

from shardline.cluster.control.messages import Routing
from shardline.cluster.gateway.errors import Refusal
from shardline.cluster.gateway.link import Link, LinkLost
from shardline.workers.requests import Output, Request

log = logging.getLogger(__name__)

# A request leaves the replica that holds its prefix once that has this much more work than the idlest.
OVERLOAD_RATIO, OVERLOAD_MARGIN = 1.5, 4


class Route:
    def __init__(self, routing: Routing) -> None:
        self.routing = routing
        self.links: dict[str, Link] = {}
        self.resumptions = 0
        self.has_served = False
        self._is_closed = False
        self._homes: LRUCache[Hashable, str] = LRUCache(65536)
        self._changed = asyncio.Event()
        self._probation = asyncio.Lock()
        self.update(routing)

    @property
    def would_answer(self) -> bool:
        """Also while a replica is being replaced or woken, since requests are held until it is back."""
        can_wake = self.routing.spec.replicas == 0
        return (self.has_served or can_wake) and not self.routing.start_error

    def update(self, routing: Routing) -> None:
        self.routing = routing
        for replica in self.links.keys() - routing.endpoints.keys():
            self.links.pop(replica).close()
        for replica in routing.endpoints.keys() - self.links.keys():
            endpoint = routing.endpoints[replica]
            self.links[replica] = Link(replica, endpoint, self._wake)
            log.info("Replica %s of %s is ready: %s", replica, routing.spec.name, endpoint.summary)
            for fallback in endpoint.fallbacks:
                log.warning("Replica %s of %s: %s", replica, routing.spec.name, fallback)
        self.has_served |= bool(self.links)
        self._wake()

    def withdraw(self) -> None:
        """The model is being unloaded: streams may end on the replicas that they have, but none will be replaced."""
        self._is_closed = True
        self._wake()

    def close(self) -> None:
        self.withdraw()
        self.update(Routing(self.routing.spec))

    async def stream(self, request: Request, affinity: Hashable) -> AsyncGenerator[list[Output], None]:
        """The request's outputs, none lost or repeated, from however many replicas it takes.

        A request that a replica took, and then died without advancing, may have killed it. Such suspects go on one at
        a time, so that a second death convicts the right one and spares its neighbours.
        """
        is_suspect = False
        while True:
            async with AsyncExitStack() as probation:
                if is_suspect:
                    await probation.enter_async_context(self._probation)
                link = await self._await_link(affinity)
                attempt, has_advanced = link.submit(request), False
                try:
                    while True:
                        outputs = await attempt.read()
                        if not has_advanced:
                            has_advanced, is_suspect = True, False
                            await probation.aclose()
                        request.answer += [output.token for output in outputs]
                        yield outputs
                        if outputs[-1].finish:
                            return
                except LinkLost:
                    self.resumptions += 1
                finally:
                    link.abandon(attempt)
            if attempt.is_taken and not has_advanced and link.replica not in self.routing.retired:
                if is_suspect:
                    raise Refusal(
                        StatusCode.ABORTED, "Two replicas failed while running this request; it is not retried."
                    )
                is_suspect = True

    def choose(self, affinity: Hashable) -> Link | None:
        link = min((link for link in self.links.values() if link.is_up), key=attrgetter("work"), default=None)
        if link:
            home = self.links.get(self._homes.get(affinity, ""))
            if home and home.is_up and home.work <= OVERLOAD_RATIO * link.work + OVERLOAD_MARGIN:
                link = home
            self._homes[affinity] = link.replica
        return link

    async def _await_link(self, affinity: Hashable) -> Link:
        while not (link := self.choose(affinity)):
            if self._is_closed:
                raise Refusal(StatusCode.UNAVAILABLE, "The model was unloaded.")
            if self.routing.start_error:
                cause = self.routing.start_error.partition("\n")[0]
                raise Refusal(StatusCode.UNAVAILABLE, f"The model cannot start. {cause}")
            await self._changed.wait()
        return link

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
