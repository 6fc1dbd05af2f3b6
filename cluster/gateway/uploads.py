"""Takes in gRPC messages, and gives up on those that are still arriving once memory is short."""

import asyncio

import psutil

from shardline.cluster.gateway.budget import Budget
from shardline.cluster.gateway.calls import Context

CHECK_SECONDS = 0.25


class Uploads:
    def __init__(self, budget: Budget, request_bytes: int) -> None:
        self._budget, self._request_bytes = budget, request_bytes
        self._process = psutil.Process()
        self._lasting = 0
        self.note_idle_memory()

    def note_idle_memory(self) -> None:
        self._ceiling = self._process.memory_info().rss + self._budget.most_bytes

    async def receive(self, context: Context) -> bytes:
        message = await self.receive_if_any(context)
        if message is None:
            raise asyncio.CancelledError  # The client went away, or gRPC has refused the message for its size.
        return message

    async def receive_if_any(self, context: Context) -> bytes | None:
        """A call's next message, or None at their end."""
        reading = asyncio.ensure_future(context.read())
        try:
            await asyncio.wait([reading], timeout=CHECK_SECONDS)
            if not reading.done():
                await self._watch(reading)
            message = reading.result()
            return message if isinstance(message, bytes) else None
        finally:
            reading.cancel()

    async def _watch(self, reading: "asyncio.Future[object]") -> None:
        """gRPC does not say how much has arrived, so the evidence is the growth of the process."""
        self._lasting += 1
        try:
            while not (await asyncio.wait([reading], timeout=CHECK_SECONDS))[0]:
                may_not_fit = self._lasting * self._request_bytes > self._budget.most_bytes
                if may_not_fit and self._process.memory_info().rss > self._ceiling:
                    raise self._budget.refusal()
        finally:
            self._lasting -= 1
