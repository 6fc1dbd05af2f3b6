"""The adapters that one rank holds, and which of them a step runs with."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from shardline.models.adapters.stack import Seating, Stack, Terms, own_terms
from shardline.models.contract.model import Model
from shardline.workers.execution.rows import StepArrays
from shardline.workers.execution.staging import upload_all
from shardline.workers.scheduling.plan import Admission

IDLE_STEPS = 64
"""How long an unused adapter stays in the stack. Restacking costs more than a few steps with one too many."""


class Adapters:
    def __init__(self, model: Model, like: Tensor) -> None:
        self._model, self._like = model, like
        self._seated: dict[int, Terms] = {}
        self._last_used: dict[int, int] = {}
        self._steps = 0
        self._stack: Stack | None = None

    def admit(self, admissions: Iterable[Admission]) -> None:
        for admission in admissions:
            if (seat := admission.prompt.seat) and seat.factors:
                self._seated[seat.index] = own_terms(self._model, seat.factors, self._like.dtype)
                seat.factors = self._stack = None

    def applied(self, step: StepArrays) -> AbstractContextManager[None]:
        if step.seats is None:
            return nullcontext()
        self._steps += 1
        self._last_used |= dict.fromkeys(set(step.seats.sequences.tolist()) - {-1}, self._steps)
        recent = {seat for seat, used in self._last_used.items() if self._steps - used < IDLE_STEPS}
        if not self._stack or self._stack.seats != recent:
            self._stack = None  # Its memory is free for the next.
            self._stack = Stack({seat: self._seated[seat] for seat in sorted(recent)}, self._like)
        return self._stack.applied(Seating(*upload_all(list(step.seats), self._like.device)))
