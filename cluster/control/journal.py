"""Keeps the controller's latest log records for the gateways to copy, since only their logs are read."""

import logging
import time
from collections import deque

from shardline.cluster.control.messages import Entry
from shardline.cluster.waiting import Signal

KEPT_ENTRIES = 1000


class Journal(logging.Handler):
    """Records must be logged on the event loop's thread."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: deque[Entry] = deque(maxlen=KEPT_ENTRIES)
        self._added = Signal()
        # Numbers begin at the time, so that they go on rising after the controller restarts.
        self.latest = time.time_ns()

    def emit(self, record: logging.LogRecord) -> None:
        self.latest += 1
        is_failed_start = getattr(record, "is_failed_start", False)
        self._entries.append(Entry(self.latest, record.name, record.levelno, self.format(record), is_failed_start))
        self._added.send()

    async def after(self, number: int) -> list[Entry]:
        """Return the entries that came after that one, as soon as there are any."""
        await self._added.until(lambda: self._entries and self.latest > number)
        return [entry for entry in self._entries if entry.number > number]
