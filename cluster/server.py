"""Puts a gateway together, on an embedded or an existing Ray cluster, and takes it apart again."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace

from shardline.cluster.config import ClusterConfig, ServerSettings
from shardline.cluster.control.controller import find_controller
from shardline.cluster.control.ray_cluster import RayCluster
from shardline.cluster.gateway.admin import Admin
from shardline.cluster.gateway.card import check_shape
from shardline.cluster.gateway.directory import Directory
from shardline.cluster.gateway.listener import Listener
from shardline.cluster.gateway.services import AdminService, InferenceService
from shardline.cluster.media.cache import MediaCache
from shardline.cluster.media.pool import MediaPool
from shardline.cluster.metrics import MeteredGateway, Metrics
from shardline.cluster.protocols.http import HttpListener
from shardline.cluster.protocols.kserve import KServeService
from shardline.cluster.protocols.openai import OpenAiApi
from shardline.cluster.protocols.readers import Readers
from shardline.cluster.startup import collector_paused
from shardline.models.errors import SetupError
from shardline.models.loading.hub import locate
from shardline.protos import admin_pb2_grpc, inference_pb2_grpc

NOTICE_SECONDS = 0.2
"""For those who watch health to hear NOT_SERVING before the port closes."""


class Server:
    def __init__(self, config: ClusterConfig, settings: ServerSettings) -> None:
        self._config, self._settings = config, settings
        self._listener = Listener(settings, config.limits)
        self._access = self._listener.access
        self.address = self._listener.address
        self._http = None if settings.http_port is None else HttpListener(settings, settings.http_port, config.limits)
        self.http_url = self._http.url if self._http else None
        self._directory = Directory(self._announce)
        self._is_draining = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Listens inside the block. On leaving it, health turns to NOT_SERVING and the calls under way may end."""
        config, settings, server = self._config, self._settings, self._listener.server
        is_embedded = settings.ray_address is None
        async with AsyncExitStack() as stack:
            ray_cluster = RayCluster(settings.ray_address)
            stack.callback(ray_cluster.close)

            # On this thread, where Ctrl-C can interrupt a download.
            folders = [locate(spec.model, weights=is_embedded and not spec.random_weights) for spec in config.models]
            located = list(zip(config.models, folders, strict=True))
            with collector_paused():
                for spec, folder in located:
                    check_shape(spec, folder)
            pool = MediaPool(replace(config, models=tuple(replace(spec, model=str(at)) for spec, at in located)))
            stack.push_async_callback(pool.close)
            ray_cluster.connect()
            controller = find_controller(can_grow=not is_embedded)
            if config.models:
                await controller.apply.remote(config.models)
            cards = [self._directory.card(spec.model, folder) for spec, folder in located]
            stack.callback(asyncio.create_task(self._directory.follow(controller)).cancel)
            await asyncio.gather(pool.start(), *cards)

            media, admin = MediaCache(pool, config.limits.media_cache_bytes), Admin(controller, self._directory)
            metrics = Metrics(self._directory, media, admin.status)
            gateway = MeteredGateway(self._directory, media, config, self._listener.budget, metrics)
            inference_pb2_grpc.add_InferenceServicer_to_server(InferenceService(gateway, self._access), server)
            admin_pb2_grpc.add_AdminServicer_to_server(AdminService(admin, self._access), server)
            KServeService(gateway, self._access, self._is_ready).add_to(server)
            if self._http:
                readers = stack.enter_context(closing(Readers()))
                stack.push_async_callback(self._http.stop)
                await self._http.start(self._is_ready, metrics, OpenAiApi(gateway, self._access, readers).routes())
            await self._listener.start(self._answering())
            stack.push_async_callback(self._drain)
            yield

    async def until_ready(self) -> dict[str, str]:
        """Wait until each model answers or has failed to start, and return the failures by model.

        Raises SetupError if an embedded cluster has models and none of them could start.
        """
        models = self._directory.models
        await self._directory.until(lambda: self._directory.has_table)
        await self._directory.until(lambda: all(each.would_answer or each.failure for each in models.values()))
        failures = {name: each.failure for name, each in models.items() if each.failure}
        if failures and len(failures) == len(models) and self._settings.ray_address is None:
            raise SetupError(" ".join(f"{name} could not start. {cause}" for name, cause in failures.items()))
        return failures

    def _answering(self) -> set[str]:
        models = [] if self._is_draining else self._directory.models.values()
        return {name for each in models if each.would_answer for name in each.spec.names}

    def _is_ready(self) -> bool:
        return bool(self._answering())

    def _announce(self) -> None:
        self._listener.announce(self._answering())

    async def _drain(self) -> None:
        self._is_draining = True
        self._announce()
        await asyncio.sleep(min(NOTICE_SECONDS, self._settings.drain_seconds))
        # Both refuse new calls, on open connections too, so that clients turn to another gateway.
        grace = self._settings.drain_seconds
        await asyncio.gather(self._listener.server.stop(grace), *([self._http.stop()] if self._http else []))
