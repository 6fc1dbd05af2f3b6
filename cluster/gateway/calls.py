"""What every call has in common: an id, a key, a log line, and a status in place of an exception."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc

from shardline.cluster.gateway.errors import Refusal, as_refusal, status_of

log = logging.getLogger("shardline.requests")

Context = grpc.aio.ServicerContext[Any, Any]


REQUEST_ID = "x-request-id"


def new_request_id() -> str:
    return secrets.token_hex(8)


@contextmanager
def logged(request_id: str, method: str) -> Iterator[None]:
    """Any failure inside leaves as a Refusal."""
    began, outcome = time.monotonic(), "OK"
    try:
        yield
    except (asyncio.CancelledError, GeneratorExit):
        outcome = "CANCELLED"
        raise
    except Exception as error:
        outcome = status_of(error).name
        raise as_refusal(error) from None
    finally:
        log.info("%s %s %s %.3f s", request_id, method, outcome, time.monotonic() - began)


@asynccontextmanager
async def call(context: Context, method: str) -> AsyncIterator[str]:
    """A gRPC call. Yields the caller's `authorization`."""
    request_id = new_request_id()
    identity = ((REQUEST_ID, request_id),)
    context.set_trailing_metadata(identity)
    try:
        with logged(request_id, method):
            yield next((str(value) for key, value in context.invocation_metadata() or () if key == "authorization"), "")
    except Refusal as refusal:
        await context.abort(refusal.code, str(refusal)[:2000], identity)


async def write(context: Context, message: Any) -> None:
    try:
        await context.write(message)
    except (grpc.aio.InternalError, asyncio.InvalidStateError):
        raise asyncio.CancelledError from None  # The client went away while this was being sent.
