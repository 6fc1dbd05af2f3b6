"""Fetches and decodes the media in a request's messages."""

import asyncio
import sys
from collections.abc import Sequence
from typing import Any

from shardline.cluster.config import ClusterConfig
from shardline.cluster.fairness import Claim
from shardline.cluster.gateway.budget import Hold
from shardline.cluster.gateway.card import Card
from shardline.cluster.media.cache import MediaCache, size_of
from shardline.cluster.media.job import Job
from shardline.cluster.media.urls import check_size, fetch
from shardline.models.contract.prompt import Item, Message, Modality
from shardline.models.errors import InputError
from shardline.protos import inference_pb2 as pb

FILES_AT_ONCE = 4
"""For one request, so that it neither fills the decoders' queue nor decodes much that it turns out not to need."""


class Intake:
    """Reads the media of one request."""

    def __init__(
        self, cache: MediaCache, config: ClusterConfig, card: Card, options: dict[str, Any], claim: Claim, hold: Hold
    ) -> None:
        self._cache, self._limits, self._card, self._options, self._claim = cache, config.media, card, options, claim
        self._bytes_left = config.limits.request_bytes
        self._hold = hold
        self._rows = 0
        self._slots = asyncio.Semaphore(FILES_AT_ONCE)

    async def messages(self, messages: Sequence[pb.Message]) -> list[Message]:
        files = {
            (index, place): asyncio.ensure_future(self._item(part, f"messages[{index}].parts[{place}]"))
            for index, message in enumerate(messages)
            for place, part in enumerate(message.parts)
            if not part.HasField("text")
        }
        try:
            items = dict(zip(files, await asyncio.gather(*files.values()), strict=True))
        finally:
            for task in files.values():
                task.cancel()
        return [
            Message(
                message.role,
                [items.get((index, place)) or self._text(message, place) for place in range(len(message.parts))],
            )
            for index, message in enumerate(messages)
        ]

    async def items(self, media: pb.Media, modality: Modality, field: str, in_clips: bool = False) -> list[Item]:
        try:
            with Hold(self._hold.budget, self._hold.tenant) as download:
                data = media.data
                if media.HasField("url"):
                    data = await fetch(media.url, self._limits, self._bytes_left, download.add)
                    check_size(len(data), self._bytes_left)  # The request's other URLs were fetched meanwhile.
                    self._bytes_left -= len(data)
                folder, description = str(self._card.folder), self._card.description
                tenant, priority = self._claim
                job = Job(folder, description, modality, data, self._options, tenant, in_clips, priority)
                items = await self._cache.items(job)
        except InputError as error:
            raise InputError(f"{field}: {error}") from None
        self._hold.share(items[0].digest, size_of(items))
        return items

    async def _item(self, part: pb.Part, field: str) -> Item:
        modality: Any = part.WhichOneof("content")
        async with self._slots:
            (item,) = await self.items(getattr(part, modality), modality, f"{field}.{modality}")
        if not self._card.cross_attends:
            self._rows += sum(piece.rows for piece in item.pieces)
            if self._rows >= self._card.context:
                raise InputError(f"The media takes {self._rows} tokens or more; the context is {self._card.context}.")
        return item

    def _text(self, message: pb.Message, place: int) -> str:
        text = message.parts[place].text
        self._hold.add(sys.getsizeof(text))
        # Many models begin an answer with the space that their template writes by itself. Sent back as it came, the
        # answer would have two, which the model never saw and the prefix cache does not hold.
        return text.removeprefix(" ") if message.role == "assistant" and place == 0 else text
