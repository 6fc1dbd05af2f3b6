"""The bytes that a gateway holds for its requests."""

from collections import Counter

from grpc import StatusCode

from shardline.cluster.gateway.errors import Refusal

RESERVE_DIVISOR = 8
"""An API key leaves one byte free for every this many that its other requests hold, so that other keys have room."""


class Budget:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = self.free = most_bytes
        self.sharers: Counter[bytes] = Counter()
        self.by_tenant: Counter[bytes] = Counter()

    def refusal(self) -> Refusal:
        return Refusal(
            StatusCode.RESOURCE_EXHAUSTED,
            f"The request does not fit in what is left of held_bytes ({self.most_bytes:,}); "
            "try again later, or send less.",
        )


class Hold:
    """Bytes that are given back at the end of a `with` block."""

    def __init__(self, budget: Budget, tenant: bytes = b"") -> None:
        self.budget, self.tenant = budget, tenant
        self._own = 0
        self._shared: dict[bytes, int] = {}

    def add(self, size: int) -> None:
        self._take(size)
        self._own += size

    def share(self, key: bytes, size: int) -> None:
        """Counted once, however many requests hold it."""
        if key not in self._shared:
            if key not in self.budget.sharers:
                self._take(size)
            self.budget.sharers[key] += 1
            self._shared[key] = size

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, *_: object) -> None:
        self._give_back(self._own)
        for key, size in self._shared.items():
            self.budget.sharers[key] -= 1
            if not self.budget.sharers[key]:
                del self.budget.sharers[key]
                self._give_back(size)

    def _take(self, size: int) -> None:
        # It must leave as much free as it holds, so that large requests never shut out small ones.
        held = self._own + sum(self._shared.values())
        reserve = held + size
        if self.tenant:
            reserve += (self.budget.by_tenant[self.tenant] - held) // RESERVE_DIVISOR
        if self.budget.free - size < reserve:
            raise self.budget.refusal()
        self.budget.free -= size
        self.budget.by_tenant[self.tenant] += size

    def _give_back(self, size: int) -> None:
        self.budget.free += size
        self.budget.by_tenant[self.tenant] -= size
