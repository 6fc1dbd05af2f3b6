"""What happens to every gRPC call before its handler runs: its key is checked, and only then is its message read."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import quote, unquote

import grpc

from shardline.cluster.config import RequestLimits
from shardline.cluster.gateway.access import Access
from shardline.cluster.gateway.budget import Budget, Hold
from shardline.cluster.gateway.calls import REQUEST_ID, Context, authorization, logged, new_request_id
from shardline.cluster.gateway.errors import Refusal
from shardline.cluster.gateway.parsing import parse_message
from shardline.cluster.gateway.sending import Unread
from shardline.cluster.gateway.uploads import Uploads
from shardline.protos import admin_pb2

OPEN = (
    "/grpc.health.v1.Health/",
    "/grpc.reflection.v1alpha.ServerReflection/",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
)
"""How the names of the methods that need no key begin. They are not logged either."""
OPEN_BYTES = 2**16
ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name
STATUS_BYTES = 7000
"""A gRPC client drops a status of over 8 KiB, and a failed start's may hold the output of several ranks."""


class Interceptor(grpc.aio.ServerInterceptor):
    """gRPC would buffer and parse any number of whole messages before it ran a handler. So each call is served as a
    stream of raw messages, which is the same on the wire, and can be refused before or while its message arrives."""

    def __init__(self, access: Access, budget: Budget, limits: RequestLimits) -> None:
        self._access, self._budget, self._limits = access, budget, limits
        self.uploads = Uploads(budget, limits.request_bytes)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None:
            return None

        async def serve(messages: AsyncIterator[bytes], context: Context) -> Any:
            trailers: tuple[tuple[str, str], ...] = ()
            try:
                if method.startswith(OPEN):
                    return await self._serve_open(handler, context)
                request_id = new_request_id()
                trailers = ((REQUEST_ID, request_id),)
                context.set_trailing_metadata(trailers)
                with logged(request_id, method.rpartition("/")[2]):
                    return await self._serve(handler, method, messages, context)
            except Refusal as refusal:
                code, reason = refusal.code, _fitted(str(refusal))
                headers_sent = refusal.headers_sent if isinstance(refusal, Unread) else None
            # Out here nothing refers to the request, which matters because a client may never take the status.
            if headers_sent:
                await asyncio.gather(headers_sent, return_exceptions=True)
            return await context.abort(code, reason, trailers)

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(serve, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(serve, None, handler.response_serializer)

    async def _serve(self, handler: Any, method: str, messages: AsyncIterator[bytes], context: Context) -> Any:
        tenant = b""
        if method.startswith(f"/{ADMIN}/"):
            self._access.require_admin(authorization(context))
        else:
            tenant = self._access.tenant(authorization(context))
        if handler.request_streaming:
            return await handler.stream_stream(messages, context)  # It parses each, since one may fail alone.
        with Hold(self._budget, tenant) as hold:
            kind = handler.request_deserializer.__self__  # The class whose FromString this is.
            data = await self.uploads.receive(context)
            request = await parse_message(kind, data, hold, self._limits.request_fields)
            del data
            return await (handler.unary_unary or handler.unary_stream)(request, context)

    async def _serve_open(self, handler: Any, context: Context) -> Any:
        """Anyone may call these, so their messages must be small."""

        async def requests() -> AsyncIterator[Any]:
            while (data := await self.uploads.receive_if_any(context)) is not None:
                if len(data) > OPEN_BYTES:
                    reason = f"A call that needs no key takes at most {OPEN_BYTES:,} bytes."
                    raise Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
                yield handler.request_deserializer(data)

        if handler.request_streaming:
            async for response in handler.stream_stream(requests(), context):
                await context.write(response)
            return None
        async for request in requests():
            return await (handler.unary_unary or handler.unary_stream)(request, context)
        raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, "The call has no message.")


def _fitted(reason: str) -> str:
    """Cut a status to its limit, which applies after gRPC has percent-encoded all but printable ASCII."""
    printable = "".join(map(chr, range(32, 127))).replace("%", "")
    return unquote(quote(reason[:STATUS_BYTES], printable, errors="replace")[:STATUS_BYTES], errors="ignore")
