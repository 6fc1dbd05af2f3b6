"""The servers that can be measured. Each streams a greedy answer of a fixed length, and yields counts of new tokens."""

import base64
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from shardline.cluster.bench.workloads import Messages
from shardline.cluster.client import AsyncClient
from shardline.models.errors import SetupError

Target = Callable[[Messages, int], AsyncIterator[int]]


@asynccontextmanager
async def grpc(model: str = "", **connection: Any) -> AsyncIterator[Target]:
    async def stream(messages: Messages, tokens: int) -> AsyncIterator[int]:
        async for delta in client.stream(messages, model=model, max_tokens=tokens, temperature=0, ignore_eos=True):
            yield len(delta.token_ids)

    async with AsyncClient(**connection) as client:
        yield stream


@asynccontextmanager
async def openai(url: str, model: str, api_key: str | None = None) -> AsyncIterator[Target]:
    async def stream(messages: Messages, tokens: int) -> AsyncIterator[int]:
        body = {
            "model": model,
            "messages": [message | {"content": list(map(_part, message["content"]))} for message in messages],
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with session.post(f"{url.rstrip('/')}/chat/completions", json=body) as response:
            if not response.ok:
                raise SetupError(f"{url} answered {response.status}: {(await response.text())[:300]}")
            counted, total = 0, None
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    if "error" in event:
                        raise SetupError(f"{url} failed during an answer: {event['error']}")
                    total = (event.get("usage") or {}).get("completion_tokens", total)
                    if any(choice["delta"].get("content") for choice in event.get("choices", ())):
                        counted += 1
                        yield 1
            # An event may hold several tokens, and a special token has no text, so only the usage is exact.
            if total is not None and total != counted:
                yield total - counted

    headers = {"authorization": f"Bearer {api_key}"} if api_key else None
    unlimited = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(headers=headers, connector=unlimited, timeout=aiohttp.ClientTimeout()) as session:
        try:
            yield stream
        except aiohttp.ClientError as error:
            cause = type(error).__name__
            raise SetupError(
                f"{url} did not answer as an OpenAI endpoint like http://HOST:PORT/v1 ({cause})."
            ) from None


def _part(part: str | dict[str, bytes]) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/jpeg;base64," + base64.b64encode(part["image"]).decode()},
    }
