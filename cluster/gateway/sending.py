"""Writes to clients' streams, and ends those that are never read so that they give up their places."""

import asyncio
from collections.abc import Awaitable
from typing import Any

import grpc

from shardline.cluster.gateway.calls import Context
from shardline.cluster.gateway.errors import Refusal


class Unread(Refusal):
    """A stream's client has stopped reading."""

    headers_sent: asyncio.Future[None] | None = None
    """What must end before a gRPC call's status can be sent."""

    def __init__(self, seconds: float) -> None:
        reason = f"The client has read nothing of the stream for {seconds:g} s, which is the limit unread_seconds."
        super().__init__(grpc.StatusCode.DEADLINE_EXCEEDED, reason)


class WriteDeadline:
    """Raises Unread from a `with` block that lasts too long. It serves one stream, whose writes take turns.

    All the writes share one timer, because an `asyncio.timeout` for each would add a quarter to the gateway's work.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._writer: asyncio.Task[Any] | None = None
        self._deadline = 0.0
        self._has_timer = self._has_expired = False

    def __enter__(self) -> None:
        self._writer, self._deadline = asyncio.current_task(), self._loop.time() + self._seconds
        if not self._has_timer:
            self._set_timer()

    def __exit__(self, *_: object) -> None:
        writer, has_expired = self._writer, self._has_expired
        self._writer, self._has_expired = None, False
        if has_expired and writer and not writer.uncancel():  # Any other cancellation goes on as it is.
            raise Unread(self._seconds) from None

    def _check(self) -> None:
        self._has_timer = False
        if not self._writer:
            return
        if self._loop.time() < self._deadline:
            self._set_timer()
        else:
            self._has_expired = True
            self._writer.cancel()

    def _set_timer(self) -> None:
        self._loop.call_at(self._deadline, self._check)
        self._has_timer = True


class Sender:
    """Writes a gRPC stream's messages, one at a time."""

    def __init__(self, context: Context, unread_seconds: float) -> None:
        self._context, self._deadline = context, WriteDeadline(unread_seconds)
        self._first_write: asyncio.Future[None] | None = None

    async def send(self, message: Any) -> None:
        writing: Awaitable[None] = self._context.write(message)
        if not self._first_write:
            # It carries the headers. If it were cancelled, gRPC would try to send them again with the status, and fail.
            self._first_write = asyncio.ensure_future(writing)
            self._first_write.add_done_callback(_ignore_error)
            writing = asyncio.shield(self._first_write)
        try:
            with self._deadline:
                await writing
        except Unread as unread:
            unread.headers_sent = self._first_write
            raise
        except (grpc.aio.InternalError, asyncio.InvalidStateError):
            raise asyncio.CancelledError from None  # The client went away while this was being sent.


def _ignore_error(write: asyncio.Future[None]) -> None:
    """Keep asyncio from logging the failure of a write whose client has left."""
    if not write.cancelled():
        write.exception()
