"""Keeps a gateway in step with the controller: its routing table, its log, and whether it can be heard at all."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from shardline.cluster.config import ModelSpec
from shardline.cluster.gateway.directory import Directory
from shardline.cluster.waiting import within

log = logging.getLogger(__name__)

REPORT_SECONDS = 1.0
SILENT_SECONDS = 20.0
"""A controller that has not answered for this long is not merely restarting."""


class Follower:
    def __init__(
        self, controller: Any, directory: Directory, on_declared: Callable[[Iterable[ModelSpec]], None] | None = None
    ) -> None:
        self._controller, self._directory, self._on_declared = controller, directory, on_declared
        self._identity = uuid.uuid4().hex
        self._table_version = ""
        self._journal_number = 0
        self.logs_failed_starts = False
        """Off while the server starts, since it then reports those itself."""

    async def join(self) -> None:
        """Note how far the controller's log has come, so that only later entries are copied."""
        self._journal_number = await self._controller.journal_end.remote()

    async def follow(self) -> None:
        try:
            await asyncio.gather(*map(self._repeat, (self._read_table, self._copy_journal, self._report)))
        finally:
            self._directory.close()

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except Exception:
                if self._directory.hears_controller:
                    log.exception("An exchange with the controller failed, and will be tried again.")
                await asyncio.sleep(REPORT_SECONDS)

    async def _read_table(self) -> None:
        version, table = await self._controller.watch.remote(self._table_version)
        if table is not None:
            self._directory.update(table)
            if self._on_declared:
                self._on_declared(routing.spec for routing in table.values())
        self._table_version = version

    async def _copy_journal(self) -> None:
        for entry in await self._controller.journal.remote(self._journal_number):
            self._journal_number = entry.number
            if self.logs_failed_starts or not entry.is_failed_start:
                logging.getLogger(entry.logger).log(entry.level, "%s", entry.text)

    async def _report(self) -> None:
        """Tell the controller which requests this gateway holds. Its answer is the sign that it lives."""
        self._directory.woken.clear()
        try:
            await within(SILENT_SECONDS, self._controller.report.remote(self._identity, self._directory.census()))
        except Exception:
            if self._directory.hears_controller:
                log.warning("The controller does not answer; serving from the replicas that are still up.")
            self._directory.set_hears_controller(False)
        else:
            if not self._directory.hears_controller:
                log.info("The controller answers again.")
                self._directory.set_hears_controller(True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._directory.woken.wait(), REPORT_SECONDS)
