"""The gateway's connection to one replica: many requests, and one message each way at a time."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from shardline.cluster import streams
from shardline.cluster.control.messages import Cancel, Endpoint, Missing, Taken
from shardline.models.errors import InputError
from shardline.workers.collectives.wire import pack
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
        self.is_taken = False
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
    def __init__(self, replica: str, endpoint: Endpoint, on_connect: Callable[[], None]) -> None:
        self.replica, self.endpoint = replica, endpoint
        self.work = 0
        self._attempts: dict[int, Attempt] = {}
        self._ids = itertools.count()
        self._outbox: list[Request | Cancel] = []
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
        # A guess at what the replica still holds. If it is wrong, the replica says so and gets everything.
        unsent = {key: piece for key, piece in request.prompt.pieces.items() if not self._sent_pieces.get(key)}
        self._sent_pieces.update(dict.fromkeys(unsent, True))
        self._send(replace(attempt.request, prompt=replace(request.prompt, pieces=unsent)))
        return attempt

    def abandon(self, attempt: Attempt) -> None:
        if self._remove(attempt.request.id):
            self._send(Cancel(attempt.request.id))

    def close(self) -> None:
        self._task.cancel()
        self._disconnect()

    async def _keep_connected(self, on_connect: Callable[[], None]) -> None:
        while True:
            try:
                reader, self._writer = await streams.connect(self.endpoint.address)
                on_connect()
                while True:
                    for reply in await streams.receive(reader):
                        self._handle(reply)
            except OSError:
                self._disconnect()
                await asyncio.sleep(RECONNECT_SECONDS)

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
            self._send(attempt.request)
        else:
            self._remove(reply.request_id)
            attempt.fail(InputError(reply.reason))

    def _remove(self, request_id: int) -> Attempt | None:
        if attempt := self._attempts.pop(request_id, None):
            self.work -= attempt.work
        return attempt

    def _send(self, message: Request | Cancel) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if self._writer:
            self._writer.write(pack(messages))

    def _disconnect(self) -> None:
        if self._writer:
            self._writer.transport.abort()
        for attempt in self._attempts.values():
            attempt.fail(LinkLost())
        self._writer, self._attempts, self._outbox, self.work = None, {}, [], 0
