"""Runs an engine inside the simulated process, and reports what it did."""

from collections import Counter
from typing import NamedTuple

from shardline.workers.local import local_engine
from tests.simulated_gpu.machine import Machine
from tests.support.workload import answer


class Outcome(NamedTuple):
    answers: dict
    summary: str
    fallbacks: dict
    at_start: Counter
    """What rank 0 did before it was ready."""
    in_steps: Counter
    """What it did for the requests."""


def serve_rounds(settings, rounds):
    """Start an engine with a GPU for each rank, as far as they go, and answer the rounds of requests."""
    from tests.simulated_gpu.state import card  # The tests' own process, which imports this module, has no card.

    devices = [f"cuda:{rank % Machine.load().gpus}" for rank in range(settings.ranks)]
    with local_engine(settings, devices) as engine:
        at_start, shard = card.counts.copy(), engine.shard
        answers = answer(engine, rounds)
        return Outcome(answers, shard.describe(), shard.fallbacks.causes, at_start, card.counts - at_start)
