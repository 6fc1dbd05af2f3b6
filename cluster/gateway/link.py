"""The gateway's connection to one replica: many requests, and one message each way at a time."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from shardline.cluster import streams
from shardline.cluster.control.messages import Cancel, Endpoint, Missing, Taken
from shardline.cluster.fairness import Claim, FairQueue
from shardline.models.contract.prompt import Piece
from shardline.models.errors import InputError
from shardline.workers.requests import Output, Request

RECONNECT_SECONDS = 0.5
PROMPT_TOKENS_PER_STREAM = 256
"""A prompt of this length, not yet read, counts as much work as one running stream."""


class LinkLost(Exception):
    pass


class Attempt:
    """A request's time on one replica."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.claim = Claim(request.tenant, request.priority)
        self.is_taken = False
        self.needs_all_pieces = False
        self.work = 1 + len(request.prompt.token_ids) // PROMPT_TOKENS_PER_STREAM
        self._outputs: list[Output] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    async def read(self) -> list[Output]:
        """All that has arrived since the last read, so a reader that falls behind catches up in one message."""
        while not self._outputs:
            if self._error:
                raise self._error
            await self._changed.wait()
            self._changed.clear()
        outputs, self._outputs = self._outputs, []
        return outputs

    def deliver(self, output: Output) -> None:
        self._outputs.append(output)
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._changed.set()


class Link:
    """Requests wait here, as they are, until the replica reads, so one that ends meanwhile leaves nothing behind.

    Those with pixels to send go one to a message, and all the others go ahead of them.
    """

    def __init__(self, replica: str, endpoint: Endpoint, on_connect: Callable[[], None]) -> None:
        self.replica, self.endpoint = replica, endpoint
        self.work = 0
        self._attempts: dict[int, Attempt] = {}
        self._ids = itertools.count()
        self._light: dict[int, Attempt] = {}
        self._heavy: FairQueue[Attempt] = FairQueue()
        self._cancels: list[Cancel] = []
        self._has_mail = asyncio.Event()
        self._sent_pieces: LRUCache[bytes, bool] = LRUCache(4096)
        self._writer: asyncio.StreamWriter | None = None
        self._task = asyncio.create_task(self._keep_connected(on_connect))

    @property
    def is_up(self) -> bool:
        return self._writer is not None

    def submit(self, request: Request) -> Attempt:
        attempt = Attempt(replace(request, id=next(self._ids), answer=list(request.answer)))
        self._attempts[attempt.request.id] = attempt
        self.work += attempt.work
        self._enqueue(attempt)
        return attempt

    def abandon(self, attempt: Attempt) -> None:
        request_id = attempt.request.id
        if not self._remove(request_id):
            return
        is_unsent = self._light.pop(request_id, None) or self._heavy.discard(attempt.claim, attempt)
        if not is_unsent:
            self._cancels.append(Cancel(request_id))
            self._has_mail.set()

    def close(self) -> None:
        self._task.cancel()
        self._disconnect()

    async def _keep_connected(self, on_connect: Callable[[], None]) -> None:
        while True:
            try:
                reader, self._writer = await streams.connect(self.endpoint.address)
                on_connect()
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._keep_sending(self._writer))
                    tasks.create_task(self._keep_receiving(reader))
            except* OSError:
                self._disconnect()
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _keep_sending(self, writer: asyncio.StreamWriter) -> None:
        while True:
            await self._has_mail.wait()
            await streams.send(writer, self._next_message())
            await asyncio.sleep(0)

    async def _keep_receiving(self, reader: asyncio.StreamReader) -> None:
        while True:
            for reply in await streams.receive(reader):
                self._handle(reply)

    def _handle(self, reply: Any) -> None:
        if not (attempt := self._attempts.get(reply.request_id)):
            return
        if isinstance(reply, Output):
            attempt.deliver(reply)
            self.work -= attempt.work - 1
            attempt.work = 1
            if reply.finish:
                self._remove(reply.request_id)
        elif isinstance(reply, Taken):
            attempt.is_taken = True
        elif isinstance(reply, Missing):
            attempt.needs_all_pieces = True
            self._enqueue(attempt)
        else:
            self._remove(reply.request_id)
            attempt.fail(InputError(reply.reason))

    def _remove(self, request_id: int) -> Attempt | None:
        if attempt := self._attempts.pop(request_id, None):
            self.work -= attempt.work
        return attempt

    def _enqueue(self, attempt: Attempt) -> None:
        if self._unsent_pieces(attempt):
            self._heavy.push(attempt.claim, attempt)
        else:
            self._light[attempt.request.id] = attempt
        self._has_mail.set()

    def _next_message(self) -> list[Request | Cancel]:
        message: list[Request | Cancel] = [*self._cancels]
        attempts = [*self._light.values(), *([self._heavy.pop()] if self._heavy else [])]
        for attempt in attempts:
            pieces = self._unsent_pieces(attempt)
            self._sent_pieces.update(dict.fromkeys(pieces, True))
            message.append(replace(attempt.request, prompt=replace(attempt.request.prompt, pieces=pieces)))
        self._cancels, self._light = [], {}
        if not self._heavy:
            self._has_mail.clear()
        return message

    def _unsent_pieces(self, attempt: Attempt) -> dict[bytes, Piece]:
        """A guess at what the replica lacks. If it is wrong, the replica says so and gets everything."""
        pieces = attempt.request.prompt.pieces
        if attempt.needs_all_pieces:
            return pieces
        return {key: piece for key, piece in pieces.items() if not self._sent_pieces.get(key)}

    def _disconnect(self) -> None:
        if self._writer:
            self._writer.transport.abort()
        for attempt in self._attempts.values():
            attempt.fail(LinkLost())
        self._writer, self._attempts, self.work = None, {}, 0
        self._light, self._heavy, self._cancels = {}, FairQueue(), []
