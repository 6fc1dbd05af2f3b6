"""What every gRPC call has in common: an id, a key, a log line, and a status in place of an exception."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from shardline.cluster.gateway.errors import as_refusal

log = logging.getLogger("shardline.requests")

Context = grpc.aio.ServicerContext[Any, Any]


@asynccontextmanager
async def call(context: Context, method: str) -> AsyncIterator[str]:
    """Yields the caller's `authorization`."""
    request_id, began, outcome = secrets.token_hex(8), time.monotonic(), "OK"
    identity = (("x-request-id", request_id),)
    context.set_trailing_metadata(identity)
    try:
        yield next((str(value) for key, value in context.invocation_metadata() or () if key == "authorization"), "")
    except (asyncio.CancelledError, GeneratorExit):
        outcome = "CANCELLED"
        raise
    except Exception as error:
        refusal = as_refusal(error)
        outcome = refusal.code.name
        await context.abort(refusal.code, str(refusal)[:2000], identity)
    finally:
        log.info("%s %s %s %.3f s", request_id, method, outcome, time.monotonic() - began)


async def write(context: Context, message: Any) -> None:
    try:
        await context.write(message)
    except (grpc.aio.InternalError, asyncio.InvalidStateError):
        raise asyncio.CancelledError from None  # The client went away while this was being sent.
