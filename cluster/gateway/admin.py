"""Changes to the declared state, checked here before the controller acts on them."""

import asyncio
from dataclasses import replace
from typing import Any

from google.protobuf.json_format import MessageToDict
from ray.exceptions import RayTaskError

from shardline.cluster.config import ModelSpec
from shardline.cluster.gateway.card import check_shape
from shardline.cluster.gateway.directory import Directory
from shardline.models.errors import InputError, SetupError
from shardline.protos import admin_pb2 as pb


class Admin:
    def __init__(self, controller: Any, directory: Directory) -> None:
        self._controller, self._directory = controller, directory

    async def load_model(self, request: pb.LoadModelRequest) -> pb.ModelStatus:
        from shardline.cluster.config_file import validated

        values = _whole_numbers(MessageToDict(request.settings))
        values |= {"model": request.model, "name": request.name, **_shape(request)}
        try:
            spec = validated(ModelSpec, values).anchored()
        except SetupError as error:
            raise InputError(str(error)) from None
        served = self._directory.models.get(spec.name)
        if served and served.route.routing.spec.model != spec.model:
            raise SetupError(f"The name {spec.name!r} serves another checkpoint; unload it first.")
        return await self._declare(spec)

    async def scale_model(self, request: pb.ScaleModelRequest) -> pb.ModelStatus:
        try:
            spec = replace(self._directory.find(request.model).route.routing.spec, **_shape(request))
        except SetupError as error:
            raise InputError(str(error)) from None
        return await self._declare(spec)

    async def unload_model(self, request: pb.UnloadModelRequest) -> pb.UnloadModelResponse:
        if not request.model:
            raise InputError("model is empty.")
        await self._controller.unload.remote(self._directory.find(request.model).name)
        return pb.UnloadModelResponse()

    async def status(self) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(models=await self._controller.status.remote())

    async def _declare(self, spec: ModelSpec) -> pb.ModelStatus:
        await asyncio.shield(self._directory.card(spec.model))
        await asyncio.to_thread(check_shape, spec)
        try:
            status: pb.ModelStatus = await self._controller.load.remote(spec)
        except RayTaskError as error:
            raise error.cause from None
        await self._directory.until(lambda: spec.name in self._directory.models)
        return status


def _shape(request: pb.LoadModelRequest | pb.ScaleModelRequest) -> dict[str, Any]:
    return {field.name: value for field, value in request.ListFields() if field.name in ("tp", "pp", "replicas")}


def _whole_numbers(settings: dict[str, Any]) -> dict[str, Any]:
    """A Struct holds every number as a float."""
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value for key, value in settings.items()
    }
