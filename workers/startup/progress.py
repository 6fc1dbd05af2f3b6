"""How far a rank's start has come."""

import time
from typing import Literal

Phase = Literal[
    "importing",
    "preparing the device",
    "connecting",
    "finding the weights",
    "loading weights",
    "checking kernels",
    "sizing the KV cache",
    "capturing graphs",
    "ready",
]


class Progress:
    """The starting thread writes this and another reads it, to tell a slow start from one that hangs."""

    def __init__(self) -> None:
        self.phase: Phase = "importing"
        self.ticks = 0
        self.downloaded = (0, 0)
        """The bytes that have arrived, and those that are expected so far."""
        self.seconds: dict[Phase, float] = {}
        """How long each phase that has ended took."""
        self._entered = time.monotonic()

    def enter(self, phase: Phase) -> None:
        now = time.monotonic()
        self.seconds[self.phase] = now - self._entered
        self.phase, self._entered = phase, now
        self.tick()

    def tick(self) -> None:
        """Note that some more of a long phase is done."""
        self.ticks += 1

    def note_download(self, arrived: int, expected: int) -> None:
        self.downloaded = max(self.downloaded, (arrived, expected))
        self.tick()
