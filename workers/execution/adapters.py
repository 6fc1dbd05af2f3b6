"""The adapters that one rank holds, and which of them a step runs with."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from shardline.models import kernels
from shardline.models.adapters.stack import MaskedStack, Seating, Stack, Terms, own_terms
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
        self.stack: Stack | None = None

    def admit(self, admissions: Iterable[Admission]) -> None:
        for admission in admissions:
            if (seat := admission.prompt.seat) and seat.factors:
                self._seated[seat.index] = own_terms(self._model, seat.factors, self._like.dtype)
                seat.factors = self.stack = None
                self._last_used.clear()  # Idle adapters may have given up their room to this one.

    def restack(self, step: StepArrays) -> None:
        if step.seats is None:
            return
        self._steps += 1
        self._last_used |= dict.fromkeys(set(step.seats.sequences.tolist()) - {-1}, self._steps)
        recent = {seat for seat, used in self._last_used.items() if self._steps - used < IDLE_STEPS}
        if not self.stack or self.stack.seats != recent:
            self.stack = None  # Its memory is free for the next.
            self.stack = self._stacked({seat: self._seated[seat] for seat in sorted(recent)})

    def applied(self, step: StepArrays) -> AbstractContextManager[None]:
        if step.seats is None or not self.stack:
            return nullcontext()
        return self.stack.applied(Seating(*upload_all(list(step.seats), self._like.device)))

    def _stacked(self, adapters: dict[int, Terms]) -> Stack:
        if self._like.is_cpu and self._like.dtype is torch.float32 and kernels.is_compiled_for_cpu():
            from shardline.models.adapters.compiled import CompiledStack  # Only once Numba is known to work.

            return CompiledStack(adapters)
        return MaskedStack(adapters, self._like)
