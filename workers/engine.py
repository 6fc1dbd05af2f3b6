"""Rank 0's loop: plan a step, send it to the other ranks, run it, and settle its samples."""

from collections import deque
from collections.abc import Iterable

from shardline.workers.execution.sampler import Pending
from shardline.workers.requests import Output, Request
from shardline.workers.scheduling.scheduler import Scheduler
from shardline.workers.shard import Shard


class Engine:
    def __init__(self, shard: Shard) -> None:
        settings = shard.settings
        self.shard = shard
        self.scheduler = Scheduler(shard.limits, settings.pp, settings.prefix_cache)
        self.depth = max(settings.pp, 2 if shard.device.type == "cuda" else 1)
        """Steps in flight: one for each pipeline stage, and on a GPU one to prepare while another runs."""
        self._in_flight: deque[Pending] = deque()
        self._last_stage = shard.team.channels[settings.ranks - settings.tp - 1] if settings.pp > 1 else None

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight or self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[Output]:
        if plan := self.scheduler.plan():
            self.shard.team.broadcast(plan)
            pending = self.shard.runner.launch(plan)
            self._in_flight.append(self._last_stage.receive if self._last_stage else pending)
            if len(self._in_flight) < self.depth:
                return []
        return self.scheduler.settle(self._in_flight.popleft()()) if self._in_flight else []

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
