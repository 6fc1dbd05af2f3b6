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

from shardline.cluster.gateway.errors import Refusal

T = TypeVar("T")

INLINE_BYTES = 2**20
PROCESSES = 2


class Readers:
    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    async def read(self, parse: Callable[[bytes], T], body: bytes) -> T:
        if len(body) <= INLINE_BYTES:
            return parse(body)
        pool = self._pool = self._pool or ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn"), _begin)
        try:
            return await asyncio.wrap_future(pool.submit(parse, body))
        except BrokenProcessPool:
            if self._pool is pool:
                self.close()
            raise Refusal(StatusCode.UNAVAILABLE, "The process that read the request died; try again.") from None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._pool = None


def _begin() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, but only starts the drain.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
