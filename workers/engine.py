"""Rank 0's loop: plan a step, send it to the other ranks, run it, and settle its samples."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from shardline.models.registry import load_prompter
from shardline.workers.execution.sampler import Pending
from shardline.workers.requests import Output, Request
from shardline.workers.scheduling.scheduler import Scheduler
from shardline.workers.shard import Shard

MASK_POLL_SECONDS = 0.0005


class Engine:
    def __init__(self, shard: Shard) -> None:
        settings = shard.settings
        self.shard = shard
        self._tokenizer: Any = None
        self._tokenizer_lock = threading.Lock()
        self.scheduler = Scheduler(shard.limits, settings.pp, settings.prefix_cache, self._load_tokenizer)
        self.depth = max(settings.pp, 2 if shard.device.type == "cuda" else 1)
        """Steps in flight: one for each pipeline stage, and on a GPU one to prepare while another runs."""
        self._in_flight: deque[Pending] = deque()
        self._last_stage = shard.team.channels[settings.ranks - settings.tp - 1] if settings.pp > 1 else None

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight or self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[Output]:
        if stuck := self.scheduler.end_stuck():
            return stuck
        if plan := self.scheduler.plan():
            self.shard.team.broadcast(plan)
            pending = self.shard.runner.launch(plan)
            self._in_flight.append(self._last_stage.receive if self._last_stage else pending)
            if len(self._in_flight) < self.depth:
                return []
        if self._in_flight:
            return self.scheduler.settle(self._in_flight.popleft()())
        time.sleep(MASK_POLL_SECONDS)  # Every request is waiting for its schema.
        return []

    def generate(self, requests: Iterable[Request]) -> dict[int, list[Output]]:
        """Run requests to their end, and return the outputs by request id."""
        outputs: dict[int, list[Output]] = {}
        for request in requests:
            self.scheduler.add(request)
            outputs[request.id] = []
        while self.is_busy:
            for output in self.step():
                outputs[output.request_id].append(output)
        return outputs

    def _load_tokenizer(self) -> Any:
        """Return the tokenizer. Only schemas need it, so it is loaded when their threads first ask."""
        with self._tokenizer_lock:
            if self._tokenizer is None:
                self._tokenizer = load_prompter(self.shard.locate(weights=False)).tokenizer
            return self._tokenizer
