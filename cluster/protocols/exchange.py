"""One HTTP request and its response, within the gateway's limits on memory and on clients that do not read."""

import asyncio
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from grpc import StatusCode

from shardline.cluster.config import RequestLimits
from shardline.cluster.gateway.budget import Hold
from shardline.cluster.gateway.calls import REQUEST_ID, new_request_id
from shardline.cluster.gateway.errors import Refusal
from shardline.cluster.gateway.sending import Unread, WriteDeadline
from shardline.models.errors import InputError

Json = dict[str, Any]

FORM_PARTS = 256
FORM_FIELD_BYTES = 2**16
CHUNK_BYTES = 2**18
EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Exchange:
    hold: Hold

    def __init__(self, request: web.Request, limits: RequestLimits) -> None:
        self.request, self.id = request, new_request_id()
        self.events: web.StreamResponse | None = None
        self._limits = limits
        self._deadline = WriteDeadline(limits.unread_seconds)
        self._held_bytes = 0

    @contextmanager
    def handled(self, hold: Hold) -> Iterator[None]:
        """The body may be read inside this block, and counts in `hold` until its end."""
        self.hold = hold
        try:
            with hold:
                yield
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise InputError("The request's body is malformed or cut short.") from None

    async def body(self) -> bytes:
        content = io.BytesIO()  # Unlike a list of chunks, it costs nothing more for tiny ones, and is not copied.
        async for chunk in self.request.content.iter_any():
            self._hold_received()
            content.write(chunk)
        return content.getvalue()

    async def form(self) -> tuple[dict[str, str], dict[str, bytes]]:
        """A multipart form's fields and its files. aiohttp's own `post` takes any number of either."""
        fields, files, count = {}, {}, 0
        try:
            async for part in await self.request.multipart():
                count += 1
                if count > FORM_PARTS:
                    raise InputError(f"The form has more than the limit of {FORM_PARTS} parts.")
                if not isinstance(part, BodyPartReader) or not part.name:
                    raise ValueError
                content = await self._content(part)
                if part.filename:
                    files[part.name] = content
                elif len(content) > FORM_FIELD_BYTES:
                    raise InputError(
                        f"A field of the form is over {FORM_FIELD_BYTES:,} bytes; a file needs a filename."
                    )
                else:
                    fields[part.name] = content.decode(part.get_charset("utf-8"))
        except InputError:
            raise
        except (ValueError, LookupError, AssertionError, RuntimeError):  # aiohttp raises each for some malformed form.
            raise InputError("The request's body is not a valid multipart form.") from None
        return fields, files

    async def send(self, *events: Json | str) -> web.StreamResponse:
        """The headers wait for the first event, so that a refusal until then has its own status."""
        lines = (f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in events)
        try:
            if self.events is None:
                self.events = web.StreamResponse(headers=EVENT_HEADERS | {REQUEST_ID: self.id})
                await self.events.prepare(self.request)
            with self._deadline:
                await self.events.write("".join(lines).encode())
        except ConnectionError:
            raise asyncio.CancelledError from None  # The client went away while this was being sent.
        except Unread:
            if transport := self.request.transport:
                transport.abort()  # Closing it would wait for the client to read.
            raise
        return self.events

    async def _content(self, part: BodyPartReader) -> bytes:
        content = io.BytesIO()
        while chunk := await part.read_chunk(CHUNK_BYTES):
            self._hold_received()
            content.write(chunk)
        if "Content-Transfer-Encoding" in part.headers and "Content-Encoding" not in part.headers:
            return bytes(part.decode(content.getvalue()))
        return content.getvalue()

    def _hold_received(self) -> None:
        received, most = self.request.content.total_bytes, self._limits.request_bytes
        if received > most:
            raise Refusal(StatusCode.OUT_OF_RANGE, f"The request is larger than the limit of {most} bytes.")
        self.hold.add(received - self._held_bytes)
        self._held_bytes = received
