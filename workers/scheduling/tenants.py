"""How a replica is shared among tenants, each of which is one API key."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from shardline.workers.scheduling.blocks import BlockPool
from shardline.workers.scheduling.sequence import Sequence


@dataclass(eq=False)
class Tenant:
    """One tenant's requests. Both lists are sorted by `Sequence.order`, the most urgent first."""

    name: bytes
    waiting: list[Sequence] = field(default_factory=list)
    running: list[Sequence] = field(default_factory=list)
    blocks: int = 0
    """The KV blocks that its requests hold. One that several of them share counts once."""

    def enqueue(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=attrgetter("order"))

    def start(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=attrgetter("order"))

    def has_lower_priority_running(self, sequence: Sequence) -> bool:
        return bool(self.running) and self.running[-1].request.priority > sequence.request.priority

    def is_prefilling_ahead_of(self, sequence: Sequence) -> bool:
        return any(each.is_prefilling and each.order < sequence.order for each in self.running)


class Tenants:
    """The tenants that have requests.

    A step's budgets go to them in turns. Rows and KV blocks go by dominant share, which is the larger of a tenant's
    fractions of the two: the tenant with the smallest is admitted first, and the one with the largest is preempted.
    """

    def __init__(self, rows: int, pool: BlockPool) -> None:
        self._rows, self._pool = rows, pool
        self._active: dict[bytes, Tenant] = {}
        self._last_turns: dict[bytes, int] = {}  # Kept for idle tenants too, or a pause would win the next turn.
        self._turns = itertools.count(1)

    def __len__(self) -> int:
        return len(self._active)

    def __iter__(self) -> Iterator[Tenant]:
        return iter(list(self._active.values()))  # A copy, because the heartbeat's thread counts requests too.

    def of(self, sequence: Sequence) -> Tenant:
        name = sequence.request.tenant
        if name not in self._active:
            self._active[name] = Tenant(name)
        return self._active[name]

    def drop_if_idle(self, tenant: Tenant) -> None:
        if not tenant.running and not tenant.waiting:
            del self._active[tenant.name]

    def by_turn(self) -> list[Tenant]:
        """The tenants, beginning with the one whose last turn is the longest ago."""
        return sorted(self._active.values(), key=lambda tenant: self._last_turns.get(tenant.name, 0))

    def end_turn(self, name: bytes) -> None:
        self._last_turns[name] = next(self._turns)

    def by_share(self) -> list[Tenant]:
        """The tenants, beginning with the smallest share. Equals go by turn."""
        return sorted(self.by_turn(), key=self._share)

    def victim(self) -> Sequence:
        """The request to preempt when KV blocks run out: the last of the tenant that keeps the most without it."""
        holders = [tenant for tenant in self._active.values() if tenant.running]
        richest = max(holders, key=lambda tenant: (self._share_without_last(tenant), tenant.running[-1].arrival))
        return richest.running[-1]

    def victim_for(self, sequence: Sequence) -> Sequence | None:
        """The request to preempt so that a waiting one can run, if any should be.

        Another tenant gives way only if it still has the larger share afterwards, so it cannot take the place back.
        """
        tenant = self.of(sequence)
        share = self._share(tenant)
        richer = [other for other in self._active.values() if self._share(other) > share]
        richest = max(richer, key=self._share_without_last, default=None)
        if richest and self._share_without_last(richest) > share:
            return richest.running[-1]
        return tenant.running[-1] if tenant.has_lower_priority_running(sequence) else None

    def _share(self, tenant: Tenant) -> float:
        return max(len(tenant.running) / self._rows, tenant.blocks / self._pool.capacity)

    def _share_without_last(self, tenant: Tenant) -> float:
        last = tenant.running[-1]
        blocks = tenant.blocks - self._pool.count_unshared(last.blocks + last.cross_blocks)
        return max((len(tenant.running) - 1) / self._rows, blocks / self._pool.capacity)
