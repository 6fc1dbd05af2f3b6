"""What every call has in common: an id, a key, a log line, and a status in place of an exception."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc

from shardline.cluster.gateway.errors import Refusal, as_refusal

log = logging.getLogger("shardline.requests")

Context = grpc.aio.ServicerContext[Any, Any]

REQUEST_ID = "x-request-id"
LOGGED_CHARACTERS = 500


class Unread(Refusal):
    """A stream's client has stopped reading."""

    headers_sent: asyncio.Future[None] | None = None
    """What must end before a gRPC call's status can be sent."""

    def __init__(self, seconds: float) -> None:
        reason = f"The client has read nothing of the stream for {seconds:g} s, which is the limit unread_seconds."
        super().__init__(grpc.StatusCode.DEADLINE_EXCEEDED, reason)


def new_request_id() -> str:
    return secrets.token_hex(8)


def authorization(context: Context) -> str:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == "authorization"), "")


@contextmanager
def logged(request_id: str, method: str) -> Iterator[None]:
    """Write a call's line to the log, with its cause if it fails. Any failure inside leaves as a Refusal."""
    began, outcome, cause = time.monotonic(), "OK", ""
    try:
        yield
    except (asyncio.CancelledError, GeneratorExit):
        outcome = "CANCELLED"
        raise
    except Exception as error:
        refusal = as_refusal(error)
        # A cause may quote the client, who must not be able to start a line or send a terminal's control codes.
        outcome, cause = refusal.code.name, ": " + str(refusal)[:LOGGED_CHARACTERS].encode("unicode_escape").decode()
        try:
            raise refusal from None
        finally:
            del refusal  # Or this frame and the traceback would keep each other, and the request, until a collection.
    finally:
        log.info("%s %s %s %.3f s%s", request_id, method, outcome, time.monotonic() - began, cause)


@asynccontextmanager
async def read_within(seconds: float) -> AsyncIterator[None]:
    """Bound a write to a client, so that a stream that is never read gives up its place."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise Unread(seconds) from None


class Sender:
    """Writes a gRPC stream's messages, one at a time."""

    def __init__(self, context: Context, unread_seconds: float) -> None:
        self._context, self._seconds = context, unread_seconds
        self._first_write: asyncio.Future[None] | None = None

    async def send(self, message: Any) -> None:
        writing: Awaitable[None] = self._context.write(message)
        if not self._first_write:
            # It carries the headers. If it were cancelled, gRPC would try to send them again with the status, and fail.
            self._first_write = asyncio.ensure_future(writing)
            writing = asyncio.shield(self._first_write)
        try:
            async with read_within(self._seconds):
                await writing
        except Unread as unread:
            unread.headers_sent = self._first_write
            raise
        except (grpc.aio.InternalError, asyncio.InvalidStateError):
            raise asyncio.CancelledError from None  # The client went away while this was being sent.
