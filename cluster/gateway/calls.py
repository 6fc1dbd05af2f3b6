"""What every call has in common: an id, a key, a log line, and a status in place of an exception."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from shardline.cluster.gateway.errors import as_refusal

log = logging.getLogger("shardline.requests")

Context = grpc.aio.ServicerContext[Any, Any]

REQUEST_ID = "x-request-id"
LOGGED_CHARACTERS = 500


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
