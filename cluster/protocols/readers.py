"""Parses large bodies in other processes. A thread would not do: JSON and base64 decoders hold the GIL throughout."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import TypeVar

from grpc import StatusCode

from shardline.cluster.fairness import Claim, FairSlots
from shardline.cluster.gateway.budget import Hold
from shardline.cluster.gateway.errors import Refusal
from shardline.cluster.gateway.parsing import count_json_values, hold_fields

T = TypeVar("T")

INLINE_BYTES = 2**20
INLINE_FIELDS = 4096
PROCESSES = 2


class Readers:
    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._slots = FairSlots(PROCESSES)

    async def read(self, parse: Callable[[bytes], T], body: bytes, hold: Hold, most_fields: int) -> T:
        """Parse a JSON body of at most `most_fields` values, which are added to `hold`."""
        if len(body) <= INLINE_BYTES and (fields := count_json_values(body, most_fields)) <= INLINE_FIELDS:
            result = parse(body)
        else:
            async with self._slots.slot(Claim(hold.tenant)):
                result, fields = await self._read_elsewhere(parse, body, most_fields)
        hold_fields(hold, fields)
        return result

    async def _read_elsewhere(self, parse: Callable[[bytes], T], body: bytes, most_fields: int) -> tuple[T, int]:
        pool = self._pool = self._pool or ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn"), _begin)
        try:
            return await asyncio.wrap_future(pool.submit(_count_and_parse, parse, body, most_fields))
        except BrokenProcessPool:
            if self._pool is pool:
                self.close()
            raise Refusal(StatusCode.UNAVAILABLE, "The process that read the request died; try again.") from None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._pool = None


def _count_and_parse(parse: Callable[[bytes], T], body: bytes, most_fields: int) -> tuple[T, int]:
    fields = count_json_values(body, most_fields)
    return parse(body), fields


def _begin() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, but only starts the drain.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
