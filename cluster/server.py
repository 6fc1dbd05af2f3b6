"""Puts a gateway together, on an embedded or an existing Ray cluster, and takes it apart again."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from typing import Any

from shardline.cluster.config import ClusterConfig, ModelSpec, ServerSettings
from shardline.cluster.control.controller import find_controller
from shardline.cluster.control.ray_cluster import RayCluster
from shardline.cluster.control.recovery import RecoveryFile
from shardline.cluster.gateway.admin import Admin
from shardline.cluster.gateway.card import check_shape, pinned
from shardline.cluster.gateway.directory import Directory
from shardline.cluster.gateway.follower import Follower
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
from shardline.cluster.waiting import unless, within
from shardline.models.errors import SetupError
from shardline.protos import admin_pb2_grpc, inference_pb2_grpc

FAREWELL_SECONDS = 2.0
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

            located = [pinned(spec) for spec in config.models]
            with collector_paused():
                for spec, folder in located:
                    check_shape(spec, folder)
            pool = MediaPool(replace(config, models=tuple(replace(spec, model=str(at)) for spec, at in located)))
            stack.push_async_callback(pool.close)
            ray_cluster.connect()
            self._ray_lost = asyncio.create_task(self._watch_ray(ray_cluster))
            stack.callback(self._ray_lost.cancel)
            controller = find_controller(can_grow=not is_embedded)
            specs = tuple(spec for spec, _ in located)
            cards = [self._directory.card(spec.model, spec.version) for spec in specs]
            await self._unless_ray_is_lost(self._declare(controller, specs, stack))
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
        """Wait until each model has all its replicas or has failed to start, and return the failures by model.

        Raises SetupError if an embedded cluster has models and none of them could start.
        """
        models = self._directory.models

        def has_settled() -> bool:
            return self._directory.has_table and all(
                each.failure or (each.would_answer and not each.route.routing.is_starting) for each in models.values()
            )

        await self._unless_ray_is_lost(self._directory.until(has_settled))
        failures = {name: each.failure for name, each in models.items() if each.failure}
        if failures and len(failures) == len(models) and self._settings.ray_address is None:
            raise SetupError(" ".join(f"{name} could not start. {cause}" for name, cause in failures.items()))
        self._follower.logs_failed_starts = True
        return failures

    async def serve_forever(self) -> None:
        """Wait until cancelled. Raises SetupError if the embedded Ray dies, since no replica could be replaced."""
        await self._unless_ray_is_lost(asyncio.Event().wait())

    async def _declare(self, controller: Any, specs: tuple[ModelSpec, ...], stack: AsyncExitStack) -> None:
        """Give the controller the config, and follow it until the stack closes."""
        recovery = RecoveryFile(self._settings.ray_address, specs) if self._settings.ray_address else None
        self._follower = Follower(controller, self._directory, recovery.save if recovery else None)
        await self._follower.join()
        await controller.apply.remote(specs, recovery and recovery.read())
        stack.callback(asyncio.create_task(self._follower.follow()).cancel)
        if recovery:
            stack.push_async_callback(self._forget_declarations, controller, recovery)

    async def _forget_declarations(self, controller: Any, recovery: RecoveryFile) -> None:
        """Remove the recovery file if the controller is still there to hold the declarations."""
        with suppress(Exception):
            await within(FAREWELL_SECONDS, controller.journal_end.remote())
            recovery.remove()

    async def _watch_ray(self, ray_cluster: RayCluster) -> str:
        part = await ray_cluster.until_lost()
        self._directory.set_hears_controller(False)
        return part

    async def _unless_ray_is_lost(self, work: Awaitable[object]) -> None:
        async def guard() -> None:
            part = await asyncio.shield(self._ray_lost)
            raise SetupError(f"The embedded Ray's {part} has died, so the server stops.")

        await unless(work, guard())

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
