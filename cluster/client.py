"""Python clients. Importing them loads neither torch nor Ray."""

import contextlib
import json
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, Self

import grpc

from shardline.cluster.composing import Conversation, File, compose, media
from shardline.protos import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from shardline.protos import inference_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class ShardlineError(Exception):
    """The server refused or failed a call, or could not be reached."""

    def __init__(self, code: grpc.StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class _Connection:
    _channels: Any

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        tls: bool = False,
        tls_ca: Path | str | None = None,
        tls_key: Path | str | None = None,
        tls_cert: Path | str | None = None,
    ) -> None:
        """`timeout` bounds each call, in seconds. Any of the PEM files turns TLS on."""
        self.address = address
        files = [Path(path).read_bytes() if path else None for path in (tls_ca, tls_key, tls_cert)]
        if tls or any(files):
            self._channel = self._channels.secure_channel(
                address, grpc.ssl_channel_credentials(*files), CHANNEL_OPTIONS
            )
        else:
            # A proxy from the environment cannot reach this host's loopback.
            direct = [("grpc.enable_http_proxy", 0)] if address.startswith(("127.", "localhost:", "[::1]")) else []
            self._channel = self._channels.insecure_channel(address, CHANNEL_OPTIONS + direct)
        self._inference = inference_pb2_grpc.InferenceStub(self._channel)
        self._admin = admin_pb2_grpc.AdminStub(self._channel)
        self._call = {"timeout": timeout, "metadata": [("authorization", f"Bearer {api_key}")] if api_key else None}

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            reason = error.details() or error.code().name
            if error.code() == grpc.StatusCode.UNAVAILABLE and "failed to connect" in reason:
                reason = f"No Shardline server answers at {self.address}: {reason.rpartition(': ')[2]}."
            raise ShardlineError(error.code(), reason) from None


class Client(_Connection):
    """`generate` and `stream` take a prompt and the keywords of `compose`."""

    _channels = grpc

    def generate(self, prompt: Conversation, **request: Any) -> pb.GenerateResponse:
        with self._errors():
            return self._inference.Generate(compose(prompt, **request), **self._call)

    def stream(self, prompt: Conversation, **request: Any) -> Iterator[pb.GenerateResponse]:
        """Closing the iterator cancels the request."""
        call = self._inference.GenerateStream(compose(prompt, **request), **self._call)
        try:
            with self._errors():
                yield from call
        finally:
            call.cancel()

    def transcribe(self, audio: File, **request: Any) -> pb.TranscribeResponse:
        """Takes `model`, `language`, `target_language`, `sampling` and `priority`."""
        with self._errors():
            return self._inference.Transcribe(pb.TranscribeRequest(audio=media(audio), **request), **self._call)

    def models(self) -> list[pb.ModelInfo]:
        with self._errors():
            return list(self._inference.ListModels(pb.ListModelsRequest(), **self._call).models)

    def load(self, model: Path | str, *, name: str = "", **settings: Any) -> admin_pb2.ModelStatus:
        """Takes the keys that a model has in the config file. Folders are the server's."""
        request = admin_pb2.LoadModelRequest(model=str(model), name=name)
        request.settings.update(json.loads(json.dumps(settings, default=os.fspath)))
        with self._errors():
            return self._admin.LoadModel(request, **self._call)

    def load_adapter(self, name: str, folder: Path | str, *, model: str = "") -> admin_pb2.ModelStatus:
        """Add a LoRA adapter to a served model, or replace the one of that name. The folder is the server's."""
        request = admin_pb2.LoadModelRequest(model=str(folder), name=name, adapter_of=model)
        with self._errors():
            return self._admin.LoadModel(request, **self._call)

    def unload(self, model: str) -> None:
        """Takes the name of a model or of an adapter."""
        with self._errors():
            self._admin.UnloadModel(admin_pb2.UnloadModelRequest(model=model), **self._call)

    def scale(
        self, model: str = "", *, tp: int | None = None, pp: int | None = None, replicas: int | None = None
    ) -> admin_pb2.ModelStatus:
        request = admin_pb2.ScaleModelRequest(model=model, tp=tp, pp=pp, replicas=replicas)
        with self._errors():
            return self._admin.ScaleModel(request, **self._call)

    def status(self) -> list[admin_pb2.ModelStatus]:
        with self._errors():
            return list(self._admin.GetStatus(admin_pb2.GetStatusRequest(), **self._call).models)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client`'s inference calls, for asyncio."""

    _channels = grpc.aio

    async def generate(self, prompt: Conversation, **request: Any) -> pb.GenerateResponse:
        with self._errors():
            return await self._inference.Generate(compose(prompt, **request), **self._call)

    async def stream(self, prompt: Conversation, **request: Any) -> AsyncIterator[pb.GenerateResponse]:
        call = self._inference.GenerateStream(compose(prompt, **request), **self._call)
        try:
            with self._errors():
                async for delta in call:
                    yield delta
        finally:
            call.cancel()

    async def transcribe(self, audio: File, **request: Any) -> pb.TranscribeResponse:
        with self._errors():
            return await self._inference.Transcribe(pb.TranscribeRequest(audio=media(audio), **request), **self._call)

    async def models(self) -> list[pb.ModelInfo]:
        with self._errors():
            return list((await self._inference.ListModels(pb.ListModelsRequest(), **self._call)).models)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
