"""Runs a workload in a closed loop: each client sends its next request when its last has ended."""

import asyncio
import time
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardline.cluster.bench.targets import Target
from shardline.cluster.bench.workloads import Messages, Workload
from shardline.models.errors import SetupError

PERCENTILES = (50, 90, 99)


@dataclass
class Result:
    workload: str
    clients: int
    requests: int
    seconds: float
    tokens_per_second: float
    first_token_ms: dict[str, float]
    between_tokens_ms: dict[str, float]
    request_ms: dict[str, float]


async def measure(target: Target, workload: Workload) -> Result:
    timelines: list[list[float]] = []

    async def client(requests: list[Messages]) -> None:
        for messages in requests:
            times, tokens = [time.perf_counter()], 0
            async for count in target(messages, workload.tokens):
                times.append(time.perf_counter())
                tokens += count
            if tokens != workload.tokens:
                raise SetupError(f"An answer had {tokens} tokens, not {workload.tokens}; is ignore_eos honoured?")
            timelines.append(times)

    began = time.perf_counter()
    await asyncio.gather(*map(client, workload.clients))
    seconds = time.perf_counter() - began
    return Result(
        workload.name,
        len(workload.clients),
        len(timelines),
        seconds,
        len(timelines) * workload.tokens / seconds,
        _percentiles([times[1] - times[0] for times in timelines]),
        _percentiles([after - before for times in timelines for before, after in pairwise(times[1:])]),
        _percentiles([times[-1] - times[0] for times in timelines]),
    )


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{each}": 1000 * float(np.percentile(seconds or [0], each)) for each in PERCENTILES}
