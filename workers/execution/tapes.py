"""Decode steps on a CPU, replayed from tapes. There is one for each kind of step that keeps coming."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline.workers.execution.rows import StepArrays
from shardline.workers.scheduling.plan import IN_FLIGHT

MOST_ROWS = 64
"""Beyond this, Python is a small part of a step."""
MOST_TAPES, MOST_SIGHTINGS = 64, 1024
PATIENCE = 8
"""Recording costs about what this many replays save."""
TABLE_BLOCKS = 64
"""Tables are padded to a multiple of this, so that a tape lasts while its sequences grow."""


class DecodeTapes:
    def __init__(self) -> None:
        self._sightings: Counter[Hashable] = Counter()
        self._tapes: OrderedDict[Hashable, tuple[Callable[[], Tensor], list[NDArray[Any]]]] = OrderedDict()
        """The least recently replayed comes first."""
        self._adapters: object = None

    def run(self, forward: Callable[[], Tensor], step: StepArrays, carried: Tensor | None, adapters: object) -> Tensor:
        """`forward` must read the step's arrays where they lie. The result is good until the next call."""
        decodes = len(step.rows) == len(step.paging.counts) <= MOST_ROWS and not step.media and step.tags is None
        if not decodes or IN_FLIGHT in step.token_ids:
            return forward()
        if adapters is not self._adapters:
            self._tapes.clear()
            self._sightings.clear()
            self._adapters = adapters
        inputs = _inputs(step, carried)
        kind = *(each.shape for each in inputs), step.seats and step.seats.sequences.tobytes()
        if kind in self._tapes:
            self._tapes.move_to_end(kind)
            replay, recorded = self._tapes[kind]
            for old, new in zip(recorded, inputs, strict=True):
                old[...] = new
            return replay()
        if len(self._sightings) >= MOST_SIGHTINGS:
            self._sightings.clear()
        self._sightings[kind] += 1
        if self._sightings[kind] != PATIENCE:
            return forward()
        from shardline.models.kernels.cpu import Tape  # Only once Numba is known to work.

        tape = Tape(forward)
        if tape.is_worth_keeping:
            self._tapes[kind] = tape.replay, inputs
            del self._sightings[kind]
            if len(self._tapes) > MOST_TAPES:
                self._tapes.popitem(last=False)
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
