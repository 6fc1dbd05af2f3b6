"""Takes in each gRPC call's message within the gateway's budget."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import psutil

from shardline.cluster.gateway.budget import Budget, Hold
from shardline.cluster.gateway.calls import Context, call
from shardline.cluster.gateway.errors import Refusal

CHECK_SECONDS = 0.25


class Uploads(grpc.aio.ServerInterceptor):
    """gRPC would buffer any number of whole messages before it ran a handler. So each call is served as a stream of one
    message, which is the same on the wire, and can be refused while it is still arriving."""

    def __init__(self, budget: Budget, request_bytes: int) -> None:
        self._budget, self._request_bytes = budget, request_bytes
        self._process = psutil.Process()
        self._lasting = 0
        self.note_idle_memory()

    def note_idle_memory(self) -> None:
        self._ceiling = self._process.memory_info().rss + self._budget.most_bytes

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler.request_streaming:
            return handler

        async def serve(_: object, context: Context) -> Any:
            with Hold(self._budget) as hold:
                try:
                    request = handler.request_deserializer(await self._receive(context, hold))
                except Refusal:
                    async with call(context, handler_call_details.method.rpartition("/")[2]):
                        raise
                try:
                    return await (handler.unary_unary or handler.unary_stream)(request, context)
                except grpc.aio.AbortError as error:
                    # gRPC keeps this error in a cycle, where its frames would hold the request until a collection.
                    del request
                    error.__traceback__ = error.__context__ = None
                    raise

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(serve, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(serve, None, handler.response_serializer)

    async def _receive(self, context: Context, hold: Hold) -> bytes:
        reading = asyncio.create_task(_read(context, hold))
        try:
            await asyncio.wait([reading], timeout=CHECK_SECONDS)
            if not reading.done():
                await self._watch(reading)
            return reading.result()
        finally:
            reading.cancel()

    async def _watch(self, reading: "asyncio.Task[bytes]") -> None:
        """gRPC does not say how much has arrived, so the evidence is the growth of the process."""
        self._lasting += 1
        try:
            while not (await asyncio.wait([reading], timeout=CHECK_SECONDS))[0]:
                may_not_fit = self._lasting * self._request_bytes > self._budget.most_bytes
                if may_not_fit and self._process.memory_info().rss > self._ceiling:
                    raise self._budget.refusal()
        finally:
            self._lasting -= 1


async def _read(context: Context, hold: Hold) -> bytes:
    if not isinstance(message := await context.read(), bytes):
        raise asyncio.CancelledError  # The client went away, or gRPC has refused the message for its size.
    try:
        hold.add(len(message))
        return message
    finally:
        del message  # A refusal's traceback keeps this frame.
