"""Changes to the declared state, checked here before the controller acts on them."""

import asyncio
import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from google.protobuf.json_format import MessageToDict
from ray.exceptions import RayTaskError

from shardline.cluster.config import ModelSpec
from shardline.cluster.gateway.card import check_shape
from shardline.cluster.gateway.directory import Directory
from shardline.models.errors import InputError, SetupError
from shardline.protos import admin_pb2 as pb

TABLE_SECONDS = 10.0
"""How long to wait for a change to reach this gateway. It never does if another has overtaken it."""


class Admin:
    def __init__(self, controller: Any, directory: Directory) -> None:
        self._controller, self._directory = controller, directory
        self._changing_adapters = asyncio.Lock()

    async def load_model(self, request: pb.LoadModelRequest) -> pb.ModelStatus:
        from shardline.cluster.config_file import validated

        if request.HasField("adapter_of"):
            return await self._load_adapter(request)
        values = _whole_numbers(MessageToDict(request.settings))
        values |= {"model": request.model, "name": request.name, **_shape(request)}
        try:
            spec = await asyncio.to_thread(validated(ModelSpec, values).anchored)
        except SetupError as error:
            raise InputError(str(error)) from None
        served = self._directory.models.get(spec.name)
        if served and served.route.routing.spec.model != spec.model:
            raise SetupError(f"The name {spec.name!r} serves another checkpoint; unload it first.")
        return await self._declare(spec, new_adapters=spec.lora)

    async def scale_model(self, request: pb.ScaleModelRequest) -> pb.ModelStatus:
        try:
            spec = replace(self._directory.find(request.model).route.routing.spec, **_shape(request))
        except SetupError as error:
            raise InputError(str(error)) from None
        return await self._declare(spec)

    async def unload_model(self, request: pb.UnloadModelRequest) -> pb.UnloadModelResponse:
        if not request.model:
            raise InputError("model is empty.")
        if (served := self._directory.find(request.model)).name == request.model:
            await self._controller.unload.remote(served.name)
        else:
            async with self._changing_adapters:
                await self._declare(self._directory.find(request.model).spec.without_adapter(request.model))
        return pb.UnloadModelResponse()

    async def status(self) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(models=await self._controller.status.remote())

    async def _load_adapter(self, request: pb.LoadModelRequest) -> pb.ModelStatus:
        if not request.name or not request.model or _shape(request) or request.settings.fields:
            raise InputError("An adapter takes a folder and a name, and no settings.")
        async with self._changing_adapters:
            spec = self._directory.find(request.adapter_of).spec.without_adapter(request.name)
            spec = await asyncio.to_thread(replace(spec, lora=spec.lora | {request.name: request.model}).anchored)
            return await self._declare(spec, new_adapters=[request.name])

    async def _declare(self, spec: ModelSpec, new_adapters: Iterable[str] = ()) -> pb.ModelStatus:
        """Adapters that were declared before are not read again, so that a lost one blocks no other change."""
        for name in spec.names:
            if (owner := self._directory.owner(name)) and owner.name != spec.name:
                raise SetupError(f"The name {name!r} is taken by {owner.name!r} or an adapter of it; unload it first.")
        await asyncio.shield(self._directory.card(spec.model))
        await asyncio.to_thread(check_shape, replace(spec, lora={name: spec.lora[name] for name in new_adapters}))
        try:
            status: pb.ModelStatus = await self._controller.load.remote(spec)
        except RayTaskError as error:
            raise error.cause from None
        models = self._directory.models
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TABLE_SECONDS):
                await self._directory.until(lambda: spec.name in models and models[spec.name].spec == spec)
        return status


def _shape(request: pb.LoadModelRequest | pb.ScaleModelRequest) -> dict[str, Any]:
    return {field.name: value for field, value in request.ListFields() if field.name in ("tp", "pp", "replicas")}


def _whole_numbers(settings: dict[str, Any]) -> dict[str, Any]:
    """A Struct holds every number as a float."""
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value for key, value in settings.items()
    }
