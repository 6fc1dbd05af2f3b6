"""The HTTP server itself: its port, TLS, size limit, health and metrics."""

import socket
from collections.abc import Callable, Iterable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from shardline.cluster.config import RequestLimits, ServerSettings
from shardline.cluster.gateway.access import tls_context
from shardline.cluster.gateway.listener import bracketed, listening_socket
from shardline.cluster.metrics import Metrics


class HttpListener:
    def __init__(self, settings: ServerSettings, port: int, limits: RequestLimits) -> None:
        self._tls = tls_context(settings)
        self._socket: socket.socket = listening_socket(settings.host, port)
        self._limits = limits
        self._drain_seconds = max(settings.drain_seconds, 0.1)  # To aiohttp, 0 means for ever.
        self._runner: web.AppRunner | None = None
        self.url = f"{'https' if self._tls else 'http'}://{bracketed(settings.host)}:{self._socket.getsockname()[1]}"

    async def start(self, is_ready: Callable[[], bool], metrics: Metrics, routes: Iterable[web.RouteDef]) -> None:
        async def health(_: web.Request) -> web.Response:
            return web.Response(text="SERVING\n") if is_ready() else web.Response(text="NOT_SERVING\n", status=503)

        async def scrape(_: web.Request) -> web.Response:
            return web.Response(body=await metrics.scrape(), headers={"Content-Type": CONTENT_TYPE_LATEST})

        app = web.Application(client_max_size=self._limits.request_bytes)
        app.add_routes([web.get("/health", health), web.get("/metrics", scrape), *routes])
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,  # A client that leaves cancels its request.
            auto_decompress=False,  # A small gzip body can unpack to any size.
            access_log=None,
            shutdown_timeout=self._drain_seconds,
        )
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, ssl_context=self._tls, backlog=socket.SOMAXCONN).start()

    async def stop(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()
        self._socket.close()
