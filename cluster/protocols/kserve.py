"""KServe v2 over gRPC, as Triton's vLLM backend speaks it."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import lru_cache
from importlib.metadata import version
from typing import TYPE_CHECKING

import grpc

from shardline.cluster.fairness import Claim, FairSlots
from shardline.cluster.gateway.access import Access
from shardline.cluster.gateway.budget import Hold
from shardline.cluster.gateway.calls import REQUEST_ID, Context, authorization, logged, new_request_id
from shardline.cluster.gateway.errors import Refusal, quoted
from shardline.cluster.gateway.gateway import Deltas, Gateway, whole
from shardline.cluster.gateway.parsing import leading_strings, parse_message
from shardline.cluster.gateway.sending import Sender, Unread
from shardline.cluster.gateway.validation import CHARACTERS_PER_TOKEN
from shardline.cluster.protocols.kserve_tensors import INPUTS, OUTPUTS, Inference, read_inference
from shardline.models.errors import InputError
from shardline.protos import kserve_pb2 as kserve

if TYPE_CHECKING:
    from shardline.models.contract.prompter import Prompter

SERVICE = "inference.GRPCInferenceService"
MODEL_VERSION = "1"
FINAL = "triton_final_response"
REQUESTS_PER_STREAM = 2048
"""At once. A stream is not read further until one of them ends."""
ID_BYTES = 4096
"""Every response repeats its request's id."""
READERS = 2
"""The most requests whose tensors are decoded at once."""

Send = Callable[[kserve.ModelStreamInferResponse], Awaitable[None]]


class KServeService:
    """The listener's interceptor has checked each call's key before it gets here."""

    def __init__(self, gateway: Gateway, access: Access, is_ready: Callable[[], bool]) -> None:
        self._gateway, self._access, self._is_ready = gateway, access, is_ready
        self._readers = FairSlots(READERS)

    def add_to(self, server: grpc.aio.Server) -> None:
        """By hand, because the name on the wire is not the one in kserve.proto, which says why."""
        handlers = {}
        for method in kserve.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods:
            kind = (
                grpc.stream_stream_rpc_method_handler
                if method.server_streaming
                else grpc.unary_unary_rpc_method_handler
            )
            request, response = getattr(kserve, method.input_type.name), getattr(kserve, method.output_type.name)
            handlers[method.name] = kind(getattr(self, method.name), request.FromString, response.SerializeToString)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])

    async def ServerLive(self, request: kserve.ServerLiveRequest, context: Context) -> kserve.ServerLiveResponse:
        return kserve.ServerLiveResponse(live=True)

    async def ServerReady(self, request: kserve.ServerReadyRequest, context: Context) -> kserve.ServerReadyResponse:
        return kserve.ServerReadyResponse(ready=self._is_ready())

    async def ModelReady(self, request: kserve.ModelReadyRequest, context: Context) -> kserve.ModelReadyResponse:
        names = [model.name for model in (await self._gateway.list_models()).models]
        is_served = request.name in names and request.version in ("", MODEL_VERSION)
        return kserve.ModelReadyResponse(ready=is_served and self._is_ready())

    async def ServerMetadata(
        self, request: kserve.ServerMetadataRequest, context: Context
    ) -> kserve.ServerMetadataResponse:
        return kserve.ServerMetadataResponse(name="shardline", version=version("shardline"))

    async def ModelMetadata(
        self, request: kserve.ModelMetadataRequest, context: Context
    ) -> kserve.ModelMetadataResponse:
        _check_version(request.version)
        served = self._gateway.directory.find(request.name)
        response = kserve.ModelMetadataResponse(
            name=request.name or served.name, versions=[MODEL_VERSION], platform="shardline"
        )
        for tensors, datatypes in ((response.inputs, INPUTS), (response.outputs, OUTPUTS)):
            for name, datatype in datatypes.items():
                tensors.add(name=name, datatype=datatype, shape=[-1 if name == "image" else 1])
        return response

    async def ModelInfer(self, request: kserve.ModelInferRequest, context: Context) -> kserve.ModelInferResponse:
        tenant = self._access.tenant(authorization(context))
        inference, response = await self._read(request, tenant), _response(request, is_final=True)
        inference.fill(response, await whole(self._gateway.generate(inference.request, tenant)))
        return response

    async def ModelStreamInfer(self, messages: AsyncIterator[bytes], context: Context) -> None:
        tenant = self._access.tenant(authorization(context))
        sender = Sender(context, self._gateway.config.limits.unread_seconds)
        writing, places = asyncio.Lock(), asyncio.Semaphore(REQUESTS_PER_STREAM)

        async def send(response: kserve.ModelStreamInferResponse) -> None:
            async with writing:
                await sender.send(response)

        try:
            async with asyncio.TaskGroup() as answers:
                async for data in messages:
                    await places.acquire()
                    answering = answers.create_task(self._answer(data, tenant, send))
                    answering.add_done_callback(lambda _: places.release())
                    del data
        except* Unread as unread:
            raise unread.exceptions[0] from None

    async def _answer(self, data: bytes, tenant: bytes, send: Send) -> None:
        """One request of a stream. Its failure is a message, and the others go on."""
        request_id, heading = new_request_id(), kserve.ModelInferRequest()

        def message(is_final: bool, error: str = "") -> kserve.ModelStreamInferResponse:
            response = _response(heading, is_final)
            response.parameters[REQUEST_ID].string_param = request_id
            return kserve.ModelStreamInferResponse(error_message=error, infer_response=response)

        async def respond(parsing: Awaitable[kserve.ModelInferRequest]) -> None:
            inference = await self._read(await parsing, tenant)
            deltas = self._gateway.generate(inference.request, tenant)
            async with aclosing(deltas if inference.streams else _in_one(deltas)) as answers:
                async for answer in answers:
                    response = message(is_final=bool(answer.finish_reason))
                    inference.fill(response.infer_response, answer)
                    await send(response)

        try:
            with logged(request_id, "ModelStreamInfer.request"), Hold(self._gateway.budget, tenant) as hold:
                heading = _heading(data)
                most_fields = self._gateway.config.limits.request_fields
                answering = respond(parse_message(kserve.ModelInferRequest, data, hold, most_fields))
                del data  # Only `respond` keeps the request, so none of it waits for a slow client to take a refusal.
                await answering
                return
        except Unread:
            raise
        except Refusal as refusal:
            reason = str(refusal)
        await send(message(is_final=True, error=reason))

    async def _read(self, request: kserve.ModelInferRequest, tenant: bytes) -> Inference:
        if len(request.id) > ID_BYTES:
            raise InputError(f"id is longer than the limit of {ID_BYTES} characters.")
        _check_version(request.model_version)
        card = await asyncio.shield(self._gateway.directory.find(request.model_name).card)

        def read() -> Inference:
            inference = read_inference(request, self._gateway.config.limits.items)
            # The gateway would keep them as text, and the model would see a template inside its template.
            if found := _controls(card.prompter).search(inference.text, 0, card.context * CHARACTERS_PER_TOKEN):
                raise InputError(
                    f"text_input holds the model's own token {quoted(found[0])}; send the user's words alone, "
                    "since the server applies the chat template and places the images."
                )
            return inference

        async with self._readers.slot(Claim(tenant)):
            return await asyncio.to_thread(read)


async def _in_one(deltas: Deltas) -> Deltas:
    yield await whole(deltas)


@lru_cache(16)
def _controls(prompter: "Prompter") -> re.Pattern[str]:
    special = [token.content for token in prompter.tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(map(re.escape, [*map(prompter.marker, prompter.takes), *special])))


def _check_version(asked: str) -> None:
    if asked not in ("", MODEL_VERSION):
        raise Refusal(grpc.StatusCode.NOT_FOUND, f"There is no version {quoted(asked)}; a model has only version 1.")


def _heading(data: bytes) -> kserve.ModelInferRequest:
    """A request's model and id. They are read without parsing it, since even its refusal must carry them."""
    strings = leading_strings(kserve.ModelInferRequest.DESCRIPTOR, data, ID_BYTES)
    return kserve.ModelInferRequest(model_name=strings.get("model_name"), id=strings.get("id"))


def _response(request: kserve.ModelInferRequest, is_final: bool) -> kserve.ModelInferResponse:
    response = kserve.ModelInferResponse(model_name=request.model_name, model_version=MODEL_VERSION, id=request.id)
    response.parameters[FINAL].bool_param = is_final
    return response
