"""A file that was seen lately, or is being decoded now, is not decoded again."""

import asyncio
from collections import Counter

from cachetools import LRUCache

from shardline.cluster.media.job import Job
from shardline.cluster.media.pool import MediaPool
from shardline.models.contract.prompt import Item


class MediaCache:
    def __init__(self, pool: MediaPool, most_bytes: int) -> None:
        self.hits: Counter[str] = Counter()
        """By checkpoint folder, as are the misses."""
        self.misses: Counter[str] = Counter()
        self._pool = pool
        self._items: LRUCache[bytes, list[Item]] = LRUCache(most_bytes, size_of)
        self._decoding: dict[bytes, asyncio.Task[list[Item]]] = {}
        self._waiters: Counter[bytes] = Counter()

    async def items(self, job: Job) -> list[Item]:
        digest = await asyncio.to_thread(job.digest) if len(job.data) > 2**20 else job.digest()
        if items := self._items.get(digest):
            self.hits[job.folder] += 1
            return items
        if digest in self._decoding:
            self.hits[job.folder] += 1
        else:
            self.misses[job.folder] += 1
            self._decoding[digest] = asyncio.create_task(self._decode(job, digest))
        self._waiters[digest] += 1
        try:
            return await asyncio.shield(self._decoding[digest])
        finally:
            self._waiters[digest] -= 1
            if not self._waiters[digest]:
                del self._waiters[digest]
                self._decoding.pop(digest).cancel()

    async def _decode(self, job: Job, digest: bytes) -> list[Item]:
        items = await self._pool.run(job)
        for index, item in enumerate(items):
            item.digest = digest + index.to_bytes(4, "big")
        if size_of(items) <= self._items.maxsize:
            self._items[digest] = items
        return items


def size_of(items: list[Item]) -> int:
    return sum(len(item.text) + sum(piece.size for piece in item.pieces) for item in items)
