"""Queues in which one API key's backlog does not hold up another's work."""

import asyncio
import bisect
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Claim(NamedTuple):
    """Whose work something is, and how urgent among that tenant's. A lower priority number goes first."""

    tenant: bytes = b""
    priority: int = 0


class FairQueue(Generic[T]):
    """Tenants take turns, and each one's items go by priority and then by arrival."""

    def __init__(self) -> None:
        self._lines: dict[bytes, list[tuple[int, T]]] = {}  # The tenant whose turn is next comes first.

    def __bool__(self) -> bool:
        return bool(self._lines)

    def push(self, claim: Claim, item: T) -> None:
        bisect.insort(self._lines.setdefault(claim.tenant, []), (claim.priority, item), key=itemgetter(0))

    def peek(self, holdings: Counter[bytes] | None = None) -> tuple[bytes, T]:
        """The next item, with its tenant. Given what the tenants hold already, those that hold least go first."""
        tenant = next(iter(self._lines)) if holdings is None else min(self._lines, key=holdings.__getitem__)
        return tenant, self._lines[tenant][0][1]

    def pop(self, tenant: bytes | None = None) -> T:
        """Take the next item, or that of the given tenant, whose turn then ends."""
        tenant = self.peek()[0] if tenant is None else tenant
        line = self._lines.pop(tenant)
        _, item = line.pop(0)
        if line:
            self._lines[tenant] = line
        return item

    def discard(self, claim: Claim, item: T) -> bool:
        """Remove an item, and return whether it was still queued."""
        line, entry = self._lines.get(claim.tenant, []), (claim.priority, item)
        if entry not in line:
            return False
        line.remove(entry)
        if not line:
            del self._lines[claim.tenant]
        return True


class FairSlots:
    """A semaphore whose next free slot goes to the tenant that holds the fewest.

    Work in a slot cannot be interrupted and may be long, so one spare slot is kept for a tenant that holds none.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._held: Counter[bytes] = Counter()
        self._waiting: FairQueue[asyncio.Future[None]] = FairQueue()

    @asynccontextmanager
    async def slot(self, claim: Claim) -> AsyncIterator[None]:
        await self.acquire(claim)
        try:
            yield
        finally:
            self.release(claim)

    async def acquire(self, claim: Claim) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.push(claim, granted)
        self._grant()
        try:
            await asyncio.shield(granted)
        except asyncio.CancelledError:
            if not self._waiting.discard(claim, granted):
                self.release(claim)
            raise

    def release(self, claim: Claim) -> None:
        self._held[claim.tenant] -= 1
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            tenant, _ = self._waiting.peek(self._held)
            spare = 0 if self._held[tenant] else 1
            if self._held.total() >= self._count + spare:
                return
            self._held[tenant] += 1
            self._waiting.pop(tenant).set_result(None)
