"""Decode steps on a CPU, replayed from tapes. There is one for each kind of step that keeps coming."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor

from shardline.models import kernels
from shardline.workers.execution.rows import StepArrays
from shardline.workers.scheduling.plan import IN_FLIGHT

MOST_ROWS = 64
"""Beyond this, Python is a small part of a step."""
PATIENCE = 8
"""Recording costs about what this many replays save."""
TABLE_BLOCKS = 64
"""Tables are padded to a multiple of this, so that a tape lasts while its sequences grow."""


class DecodeTapes:
    def __init__(self) -> None:
        self._sightings: LRUCache[Hashable, int] = LRUCache(1024)
        self._tapes: LRUCache[Hashable, tuple[Callable[[], Tensor], list[NDArray[Any]]]] = LRUCache(MOST_ROWS)
        self._adapters: object = None

    def run(self, forward: Callable[[], Tensor], step: StepArrays, carried: Tensor | None, adapters: object) -> Tensor:
        """`forward` must read the step's arrays where they lie. The result is good until the next call."""
        decodes = len(step.rows) == len(step.paging.counts) <= MOST_ROWS and not step.media and step.tags is None
        if not decodes or IN_FLIGHT in step.token_ids or not kernels.is_compiled_for_cpu():
            return forward()
        if adapters is not self._adapters:
            self._tapes.clear()
            self._sightings.clear()
            self._adapters = adapters
        inputs = _inputs(step, carried)
        kind = *(each.shape for each in inputs), step.seats and step.seats.sequences.tobytes()
        if kind in self._tapes:
            replay, recorded = self._tapes[kind]
            for old, new in zip(recorded, inputs, strict=True):
                old[...] = new
            return replay()
        self._sightings[kind] = self._sightings.get(kind, 0) + 1
        if self._sightings[kind] != PATIENCE:
            return forward()
        from shardline.models.kernels.cpu import Tape  # Only once Numba is known to work.

        tape = Tape(forward)
        if tape.is_worth_keeping:
            self._tapes[kind] = tape.replay, inputs
            del self._sightings[kind]
        return tape.result


def _inputs(step: StepArrays, carried: Tensor | None) -> list[NDArray[Any]]:
    inputs = [step.token_ids, step.positions] + ([] if carried is None else [carried.numpy()])
    for paging in filter(None, (step.paging, step.cross)):
        rows, blocks = paging.tables.shape
        padded = np.zeros((rows, blocks + -blocks % TABLE_BLOCKS), np.int64)
        padded[:, :blocks] = paging.tables
        paging.tables = padded
        inputs += [paging.slots, paging.tables, paging.first, paging.end]
    return inputs
