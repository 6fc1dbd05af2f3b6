"""Shares the gateway's event loop among the streams that have tokens to send."""

import asyncio
from collections import Counter

from grpc import StatusCode

from shardline.cluster.fairness import Claim, FairQueue
from shardline.cluster.gateway.errors import Refusal

ROUND = 512
"""The work of one round of the event loop, in tokens or log-probabilities. It takes a few milliseconds."""
MESSAGE = 16
"""The work of sending a message, whatever it holds."""
FREE_ROUNDS = 8
"""Rounds that are left to other work after a full one. They cost microseconds if there is none."""
SATURATED = 512 * ROUND
"""With this much work waiting, each stream stands still for a second or more between its messages."""


class Pacer:
    """gRPC takes up at most one new call in each round of the event loop, and every call needs several rounds. So the
    rounds must stay short, however many tokens the replicas send. A stream that waits sends more in its next message.
    """

    def __init__(self) -> None:
        self._waiting: FairQueue[tuple[asyncio.Future[None], int]] = FairQueue()
        self._backlog: Counter[bytes] = Counter()
        self._spent = 0

    async def turn(self, tenant: bytes, entries: int) -> None:
        """Return when a message of this many tokens and log-probabilities may be built and sent."""
        work = MESSAGE + entries
        if not self._spent:
            self._next_round_after(0)
        if self._spent < ROUND:
            self._spent += work
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting.push(Claim(tenant), (granted, work))
        self._backlog[tenant] += work
        try:
            await granted
        finally:
            self._backlog[tenant] -= work

    def check(self, tenant: bytes) -> None:
        """Refuse a new request while the gateway is saturated, unless its key has less than an equal part in that."""
        backlog = +self._backlog
        total = backlog.total()
        if total > SATURATED and backlog[tenant] * len(backlog) >= total:
            reason = "The gateway is saturated: it cannot send tokens as fast as they come; try again later."
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, reason)

    def _next_round(self) -> None:
        self._spent = 0
        while self._waiting and self._spent < ROUND:
            granted, work = self._waiting.pop()
            if not granted.cancelled():
                granted.set_result(None)
                self._spent += work
        if self._spent:
            self._next_round_after(FREE_ROUNDS if self._waiting else 0)

    def _next_round_after(self, rounds: int) -> None:
        loop = asyncio.get_running_loop()
        if rounds:
            loop.call_soon(self._next_round_after, rounds - 1)
        else:
            loop.call_soon(self._next_round)
