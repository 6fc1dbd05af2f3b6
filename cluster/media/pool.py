"""A bounded pool of media workers. One that crashes or hangs costs only the file that it was given."""

import asyncio
import os
import pickle
import signal
import sys
from dataclasses import replace
from typing import NamedTuple

import psutil

from shardline.cluster import streams
from shardline.cluster.config import ClusterConfig
from shardline.cluster.fairness import Claim, FairSlots
from shardline.cluster.media.job import Job
from shardline.models.contract.prompt import Item
from shardline.models.errors import InputError, SetupError
from shardline.workers.collectives.wire import Address

# Threads do not survive a fork, and the pool is parallel already.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

Decoded = list[Item] | InputError | SetupError


class Worker(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    pid: int


class MediaPool:
    def __init__(self, config: ClusterConfig) -> None:
        self._config = config
        size = config.limits.decoders or min(max(2, (os.cpu_count() or 1) // 2), 16)
        self._slots = FairSlots(size)
        self._running: set[asyncio.Task[Decoded]] = set()
        self._idle: list[Worker] = []
        self._parent: asyncio.subprocess.Process | None = None
        self._address: Address | None = None
        self._starting = asyncio.Lock()

    async def start(self) -> Address:
        async with self._starting:
            if not (self._address and self._parent and self._parent.returncode is None):
                self._address = None
                self._parent = parent = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "shardline.cluster.media.worker"),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    env=os.environ | ONE_THREAD,
                    process_group=0,  # Not a session, which Linux would give a full share whatever its niceness.
                )
                assert parent.stdin
                assert parent.stdout
                parent.stdin.write(pickle.dumps(self._config))
                self._address = await streams.receive(parent.stdout)
            assert self._address
            return self._address

    async def run(self, job: Job) -> list[Item]:
        claim = Claim(job.tenant, job.priority)
        await self._slots.acquire(claim)
        # A job that has begun keeps its slot to the end, even if nobody waits for it any more.
        running = asyncio.create_task(self._run(job))
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        running.add_done_callback(lambda _: self._slots.release(claim))
        result = await asyncio.shield(running)
        if isinstance(result, Exception):
            raise result
        return result

    async def close(self) -> None:
        for worker in self._idle:
            worker.writer.close()
        if self._parent and self._parent.returncode is None:
            os.killpg(self._parent.pid, signal.SIGKILL)
            await self._parent.communicate()

    async def _run(self, job: Job) -> Decoded:
        worker, limit = await self._worker(), self._config.limits.decode_seconds
        try:
            result = await _decoded(worker, job, len(self._running), limit)
        except TimeoutError:
            os.kill(worker.pid, signal.SIGKILL)
            result = InputError(f"The {job.modality} took longer to decode than the limit of {limit} s.")
        except (OSError, psutil.NoSuchProcess):
            result = InputError(f"The {job.modality} crashed its decoder.")
        else:
            self._idle.append(worker)
            return result
        worker.writer.transport.abort()
        return result

    async def _worker(self) -> Worker:
        while self._idle:
            if not (worker := self._idle.pop()).reader.at_eof():
                return worker
            worker.writer.close()
        reader, writer = await streams.connect(await self.start())
        return Worker(reader, writer, pid=await streams.receive(reader))


async def _decoded(worker: Worker, job: Job, crowd: int, seconds: float) -> Decoded:
    """The time that a worker waits for a busy processor is not its file's fault, and does not count."""
    process = psutil.Process(worker.pid)
    began = sum(process.cpu_times()[:2])
    reply = asyncio.create_task(_exchange(worker, job, crowd))
    while not (await asyncio.wait([reply], timeout=seconds))[0]:
        used = sum(process.cpu_times()[:2]) - began
        began, seconds = began + used, seconds - used
        if not used or seconds < 1:
            reply.cancel()
            raise TimeoutError
    return reply.result()


async def _exchange(worker: Worker, job: Job, crowd: int) -> Decoded:
    # As a buffer, the file travels beside the pickle and is not copied into it.
    await streams.send(worker.writer, (replace(job, data=b""), pickle.PickleBuffer(job.data), crowd))
    result: Decoded = await streams.receive(worker.reader)
    return result
