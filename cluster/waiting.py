"""Ways to wait on an event loop: for a condition, for a result within a limit, or for one unless something fails."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Signal:
    """Wakes all who wait whenever something has changed, so that each can look again."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def send(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self) -> None:
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


async def within(seconds: float, work: Awaitable[T]) -> T:
    """Return the result of `work`, or raise TimeoutError once this process has run for that long without it.

    The limit is counted in slices, and a pause of the whole host, however long, uses up only one. By the clock, every
    peer would seem to have been silent throughout.
    """
    task, slices = asyncio.ensure_future(work), max(2, math.ceil(seconds))
    try:
        for _ in range(slices):
            done, _ = await asyncio.wait([task], timeout=seconds / slices)
            if done:
                return task.result()
        raise TimeoutError
    finally:
        task.cancel()


async def unless(work: Awaitable[T], *guards: Awaitable[None]) -> T:
    """Return the result of `work`, unless a guard raises first. Guards never return."""
    task = asyncio.ensure_future(work)
    tasks: list[asyncio.Future[Any]] = [task, *map(asyncio.ensure_future, guards)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if errors := [error for each in done if (error := each.exception())]:
            raise errors[0]
        return task.result()
    finally:
        for each in tasks:
            each.cancel()
