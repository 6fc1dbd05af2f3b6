"""The bytes that a gateway holds for its requests."""

from collections import Counter

from grpc import StatusCode

from shardline.cluster.gateway.errors import Refusal


class Budget:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = self.free = most_bytes
        self.sharers: Counter[bytes] = Counter()

    def refusal(self) -> Refusal:
        return Refusal(
            StatusCode.RESOURCE_EXHAUSTED,
            f"The request does not fit in what is left of held_bytes ({self.most_bytes:,}); "
            "try again later, or send less.",
        )


class Hold:
    """Bytes that are given back at the end of a `with` block."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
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
        self.budget.free += self._own
        for key, size in self._shared.items():
            self.budget.sharers[key] -= 1
            if not self.budget.sharers[key]:
                del self.budget.sharers[key]
                self.budget.free += size

    def _take(self, size: int) -> None:
        # It must leave as much free as it holds, so that large requests never shut out small ones.
        if self.budget.free - size < self._own + sum(self._shared.values()) + size:
            raise self.budget.refusal()
        self.budget.free -= size
