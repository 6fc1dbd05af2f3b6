"""One model's replicas: which of them gets a request, and where a stream continues when its replica is lost."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Hashable
from contextlib import AsyncExitStack
from dataclasses import replace
from operator import attrgetter

from cachetools import LRUCache
from grpc import StatusCode

from shardline.cluster.control.messages import Routing
from shardline.cluster.gateway.errors import Refusal
from shardline.cluster.gateway.link import Link, LinkLost
from shardline.cluster.waiting import Signal
from shardline.workers.requests import Output, Request

log = logging.getLogger(__name__)

# A request leaves the replica that holds its prefix once that has this much more work than the idlest.
OVERLOAD_RATIO, OVERLOAD_MARGIN = 1.5, 4
LOG_SECONDS = 0.2
PROOF_TOKENS, PROOF_GROWTH = 2, 8
"""A request clears itself of a replica's death by running this many tokens, and so many times more after each further
one. Two are the least that include a decode step."""


class Route:
    def __init__(self, routing: Routing, on_change: Callable[[], None] = lambda: None) -> None:
        """The route keeps to the version that `routing` gives new requests now."""
        self.routing, self._version = routing, routing.version
        self.links: dict[str, Link] = {}
        self.resumptions = 0
        self.has_served = False
        self._is_closed = False
        self._hears_controller = True
        self._homes: LRUCache[Hashable, str] = LRUCache(65536)
        self._changed, self._on_change = Signal(), on_change
        self._probation = asyncio.Lock()
        self._moved: Counter[str] = Counter()
        self.update(routing)

    @property
    def would_answer(self) -> bool:
        """Also while a replica is being replaced or woken, since requests are held until it is back."""
        if not self._hears_controller:
            return any(link.is_up for link in self.links.values())
        can_wake = self.routing.spec.replicas == 0
        return (self.has_served or can_wake) and not self.routing.start_error

    def update(self, routing: Routing) -> None:
        self.routing = routing
        endpoints = {replica: each for replica, each in routing.endpoints.items() if each.version == self._version}
        for replica in self.links.keys() - endpoints.keys():
            self.links.pop(replica).close()
        for replica in endpoints.keys() - self.links.keys():
            self.links[replica] = Link(replica, endpoints[replica], self._note_connection)
            log.info("Replica %s of %s is ready: %s", replica, routing.spec.name, endpoints[replica].summary)
            for fallback in endpoints[replica].fallbacks:
                log.warning("Replica %s of %s: %s", replica, routing.spec.name, fallback)
        self.has_served |= bool(self.links)
        self._changed.send()

    def set_hears_controller(self, hears: bool) -> None:
        self._hears_controller = hears
        self._changed.send()

    def withdraw(self) -> None:
        """The model is being unloaded: streams may end on the replicas that they have, but none will be replaced."""
        self._is_closed = True
        self._changed.send()

    def close(self) -> None:
        self.withdraw()
        self.update(replace(self.routing, endpoints={}))

    async def stream(self, request: Request, affinity: Hashable) -> AsyncGenerator[list[Output], None]:
        """The request's outputs, none lost or repeated, from however many replicas it takes.

        A request that a replica took, and that had not got far when the replica died, may have killed it. Such suspects
        go on one at a time, so that another death convicts the right one and spares its neighbours.
        """
        deaths, is_suspect = 0, False
        while True:
            async with AsyncExitStack() as probation:
                if is_suspect:
                    await probation.enter_async_context(self._probation)
                link = await self._await_link(affinity)
                attempt, tokens = link.submit(request), 0
                try:
                    while True:
                        outputs = await attempt.read()
                        tokens += len(outputs)
                        if is_suspect and tokens >= _proof_tokens(deaths):
                            is_suspect = False
                            await probation.aclose()
                        request.answer += [output.token for output in outputs]
                        yield outputs
                        if outputs[-1].finish:
                            return
                except LinkLost:
                    self._note_resumption(link.replica)
                finally:
                    link.abandon(attempt)
            if attempt.is_taken and link.replica not in self.routing.retired:
                deaths += 1
                if is_suspect:
                    raise Refusal(
                        StatusCode.ABORTED, f"{deaths} replicas failed while running this request; it is not retried."
                    )
                is_suspect = tokens < _proof_tokens(deaths)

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
            if self._version != self.routing.version and not self.links:
                raise Refusal(StatusCode.UNAVAILABLE, "The version of the model that took this request has gone.")
            if not self._hears_controller:
                raise Refusal(StatusCode.UNAVAILABLE, "The model has no replica, and the controller does not answer.")
            if self.routing.start_error and not self.links:
                cause = self.routing.start_error.partition("\n")[0]
                raise Refusal(StatusCode.UNAVAILABLE, f"The model cannot start. {cause}")
            await self._changed.wait()
        return link

    def _note_connection(self) -> None:
        self._changed.send()
        self._on_change()

    def _note_resumption(self, replica: str) -> None:
        """Count a stream that has lost its replica, and log those that lost it together as one line."""
        self.resumptions += 1
        if not self._moved[replica]:
            asyncio.get_running_loop().call_later(LOG_SECONDS, self._log_resumptions, replica)
        self._moved[replica] += 1

    def _log_resumptions(self, replica: str) -> None:
        count = self._moved.pop(replica)
        log.info("%d stream(s) of %s lost replica %s, and resume on another", count, self.routing.spec.name, replica)


def _proof_tokens(deaths: int) -> int:
    return int(PROOF_TOKENS * PROOF_GROWTH ** (deaths - 1))
