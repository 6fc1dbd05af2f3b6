"""Changes to the declared state, checked here before the controller acts on them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

from google.protobuf.json_format import MessageToDict
from grpc import StatusCode
from ray.exceptions import RayTaskError

from shardline.cluster.config import ModelSpec
from shardline.cluster.gateway.card import check_shape, pinned
from shardline.cluster.gateway.directory import Directory
from shardline.cluster.gateway.errors import Refusal
from shardline.cluster.waiting import unless
from shardline.models.contract.prompt import Adapter
from shardline.models.errors import InputError, SetupError
from shardline.protos import admin_pb2 as pb

T = TypeVar("T")

TABLE_SECONDS = 10.0
"""How long to wait for a change to reach this gateway. It never does if another has overtaken it."""


class Admin:
    """The controller is sent the change and not its result, since this gateway's table may be behind."""

    def __init__(self, controller: Any, directory: Directory) -> None:
        self._controller, self._directory = controller, directory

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
        spec, _ = await asyncio.to_thread(pinned, spec)
        await self._check(spec)
        return await self._apply(self._controller.load.remote(spec), spec.name, lambda now: now == spec)

    async def scale_model(self, request: pb.ScaleModelRequest) -> pb.ModelStatus:
        shape = _shape(request)
        try:
            # Its adapters are not read again, so that a lost one blocks no other change.
            spec = replace(self._directory.find(request.model).spec, **shape, lora={})
        except SetupError as error:
            raise InputError(str(error)) from None
        await self._check(spec)
        scaling = self._controller.scale.remote(spec.name, shape)
        return await self._apply(scaling, spec.name, lambda now: shape.items() <= vars(now).items())

    async def unload_model(self, request: pb.UnloadModelRequest) -> pb.UnloadModelResponse:
        if not request.model:
            raise InputError("model is empty.")
        if (served := self._directory.find(request.model)).name == request.model:
            await self._answer(self._controller.unload.remote(served.name))
        else:
            await self._set_adapter(served.name, request.model, None)
        return pb.UnloadModelResponse()

    async def status(self) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(models=await self._answer(self._controller.status.remote()))

    async def _load_adapter(self, request: pb.LoadModelRequest) -> pb.ModelStatus:
        if not request.name or not request.model or _shape(request) or request.settings.fields:
            raise InputError("An adapter takes a folder and a name, and no settings.")
        spec = replace(
            self._directory.find(request.adapter_of).spec, lora={request.name: request.model}, lora_digests={}
        )
        spec = await asyncio.to_thread(spec.anchored)
        await self._check(spec)
        return await self._set_adapter(spec.name, request.name, spec.adapter(request.name))

    async def _set_adapter(self, model: str, name: str, adapter: Adapter | None) -> pb.ModelStatus:
        setting = self._controller.set_adapter.remote(model, name, adapter)
        return await self._apply(setting, model, lambda now: now.adapter(name) == adapter)

    async def _check(self, spec: ModelSpec) -> None:
        card = await asyncio.shield(self._directory.card(spec.model, spec.version))
        await asyncio.to_thread(check_shape, spec, card.folder)

    async def _apply(
        self, change: Awaitable[pb.ModelStatus], name: str, shows_change: Callable[[ModelSpec], bool]
    ) -> pb.ModelStatus:
        status = await self._answer(change)
        models = self._directory.models
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TABLE_SECONDS):
                await self._directory.until(lambda: name in models and shows_change(models[name].spec))
        return status

    async def _answer(self, call: Awaitable[T]) -> T:
        """Return the controller's answer, however long a change takes, unless the controller falls silent."""

        async def guard() -> None:
            await self._directory.until(lambda: not self._directory.hears_controller)
            raise Refusal(StatusCode.UNAVAILABLE, "The controller does not answer.")

        try:
            return await unless(call, guard())
        except RayTaskError as error:
            raise error.cause from None


def _shape(request: pb.LoadModelRequest | pb.ScaleModelRequest) -> dict[str, Any]:
    return {field.name: value for field, value in request.ListFields() if field.name in ("tp", "pp", "replicas")}


def _whole_numbers(settings: dict[str, Any]) -> dict[str, Any]:
    """A Struct holds every number as a float."""
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value for key, value in settings.items()
    }
