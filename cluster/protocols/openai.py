"""OpenAI's HTTP API."""

import json
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from shardline.cluster.gateway.access import Access
from shardline.cluster.gateway.budget import Hold
from shardline.cluster.gateway.calls import REQUEST_ID, logged
from shardline.cluster.gateway.errors import Refusal, quoted
from shardline.cluster.gateway.gateway import Deltas, Gateway
from shardline.cluster.gateway.sending import Unread
from shardline.cluster.protocols.exchange import Exchange, Json
from shardline.cluster.protocols.openai_requests import Speech, read_chat
from shardline.cluster.protocols.readers import Readers
from shardline.models.errors import InputError
from shardline.protos import inference_pb2 as pb

HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.UNIMPLEMENTED: 404,
    StatusCode.OUT_OF_RANGE: 413,
    StatusCode.ABORTED: 422,  # Clients retry 409 and 5xx by themselves, and this request may be what kills replicas.
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
}
ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
IMPOSSIBLE = -9999.0
"""OpenAI's log-probability in place of minus infinity, which JSON lacks."""


Endpoint = Callable[[Exchange], Awaitable[web.StreamResponse]]


class OpenAiApi:
    def __init__(self, gateway: Gateway, access: Access, readers: Readers) -> None:
        self._gateway, self._access, self._readers = gateway, access, readers
        self._started = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        endpoints: list[tuple[str, str, Endpoint]] = [
            ("POST", "/v1/chat/completions", self._chat),
            ("POST", "/v1/audio/transcriptions", partial(self._speech, target_language="")),
            ("POST", "/v1/audio/translations", partial(self._speech, target_language="en")),
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{model:.+}", self._model),
            ("*", "/{other:.*}", self._other),
        ]
        return [web.route(method, path, self._handler(path, endpoint)) for method, path, endpoint in endpoints]

    def _handler(self, path: str, endpoint: Endpoint) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            exchange = Exchange(request, self._gateway.config.limits)
            try:
                with logged(exchange.id, path):
                    tenant = self._access.tenant(request.headers.get("Authorization", ""))
                    with exchange.handled(Hold(self._gateway.budget, tenant)):
                        response = await endpoint(exchange)
            except Refusal as refusal:
                status = HTTP_STATUS.get(refusal.code, 500)
                kind = ERROR_TYPES.get(status, "invalid_request_error")
                error = {"message": str(refusal), "type": kind, "param": None, "code": refusal.code.name.lower()}
                if exchange.events is not None:
                    if not isinstance(refusal, Unread):
                        with suppress(Unread):
                            await exchange.send({"error": error})
                    return exchange.events
                response = web.json_response({"error": error}, status=status)
            if not response.prepared:
                response.headers[REQUEST_ID] = exchange.id
            return response

        return handle

    async def _chat(self, exchange: Exchange) -> web.StreamResponse:
        most_fields = self._gateway.config.limits.request_fields
        request, streams, wants_usage = await self._readers.read(
            read_chat, await exchange.body(), exchange.hold, most_fields
        )
        model = request.model or self._gateway.directory.find("").name
        head = {"id": f"chatcmpl-{exchange.id}", "created": int(time.time()), "model": model}
        deltas = self._gateway.generate(request, exchange.hold.tenant)
        if not streams:
            return web.Response(text=await _completion(head, deltas), content_type="application/json")
        head["object"], role = "chat.completion.chunk", {"role": "assistant"}
        async with aclosing(deltas):
            async for delta in deltas:
                if delta.text or delta.logprobs or delta.finish_reason or role:
                    await exchange.send(head | {"choices": [_choice(delta, delta=role | {"content": delta.text})]})
                    role = {}
        usage = [head | {"choices": [], "usage": _usage(delta.usage)}] if wants_usage else []
        return await exchange.send(*usage, "[DONE]")

    async def _speech(self, exchange: Exchange, target_language: str) -> web.Response:
        fields, files = await exchange.form()
        if files.keys() != {"file"}:
            raise InputError("Send the recording as the one file of a multipart form, named 'file'.")
        speech = Speech.read(fields)
        request = pb.TranscribeRequest(
            model=speech.model,
            audio=pb.Media(data=files.pop("file")),
            language=speech.language,
            target_language=target_language,
            sampling=speech.sampling(),
            priority=speech.priority,
        )
        answer = await self._gateway.transcribe(request, exchange.hold.tenant)
        if speech.response_format == "text":
            return web.Response(text=answer.text)
        read, written = answer.usage.prompt_tokens, answer.usage.completion_tokens
        usage = {"type": "tokens", "input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        return web.json_response({"text": answer.text, "usage": usage, "finish_reason": answer.finish_reason})

    async def _models(self, _: Exchange) -> web.Response:
        return web.json_response({"object": "list", "data": await self._listing()})

    async def _model(self, exchange: Exchange) -> web.Response:
        name = exchange.request.match_info["model"]
        for model in await self._listing():
            if model["id"] == name:
                return web.json_response(model)
        raise Refusal(StatusCode.NOT_FOUND, f"The model {quoted(name)} is not served.")

    async def _other(self, exchange: Exchange) -> web.Response:
        asked = quoted(f"{exchange.request.method} {exchange.request.path}")
        raise Refusal(StatusCode.UNIMPLEMENTED, f"This server does not have {asked}.")

    async def _listing(self) -> list[Json]:
        common = {"object": "model", "created": self._started, "owned_by": "shardline"}
        models = (await self._gateway.list_models()).models
        return [{"id": model.name, **common, "max_model_len": model.context_tokens} for model in models]


async def _completion(head: Json, deltas: Deltas) -> str:
    """The JSON of a whole answer. Its log-probabilities are written as they come, since at once they take seconds."""
    texts: list[str] = []
    logprobs: list[str] = []
    async with aclosing(deltas):
        async for delta in deltas:
            texts.append(delta.text)
            logprobs += map(json.dumps, _logprobs(delta))
    message = {"role": "assistant", "content": "".join(texts), "refusal": None}
    choice = {"index": 0, "message": message, "finish_reason": delta.finish_reason, "logprobs": None}
    if logprobs:
        choice["logprobs"] = {"refusal": None, "content": []}
    body = json.dumps(head | {"object": "chat.completion", "usage": _usage(delta.usage), "choices": [choice]})
    if not logprobs:
        return body
    before, _, after = body.rpartition("[]")  # Nothing but brackets follows that list.
    return f"{before}[{', '.join(logprobs)}]{after}"


def _choice(answer: pb.GenerateResponse, **content: Json) -> Json:
    tokens = _logprobs(answer)
    logprobs = {"content": tokens, "refusal": None} if tokens else None
    return {"index": 0, **content, "logprobs": logprobs, "finish_reason": answer.finish_reason or None}


def _logprobs(answer: pb.GenerateResponse) -> list[Json]:
    return [_token(each) | {"top_logprobs": [_token(other) for other in each.top]} for each in answer.logprobs]


def _token(token: pb.TokenLogprob) -> Json:
    # Part of a character decodes to U+FFFD, whose bytes are not the token's.
    spelling = None if "\ufffd" in token.text else list(token.text.encode())
    return {"token": token.text, "logprob": max(IMPOSSIBLE, token.logprob), "bytes": spelling}


def _usage(usage: pb.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
