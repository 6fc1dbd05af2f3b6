"""Which requests a gateway takes on: a model's `max_requests`, shared among API keys, and each key's own limits."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from grpc import StatusCode

from shardline.cluster.config import RequestLimits
from shardline.cluster.gateway.directory import Directory, Served
from shardline.cluster.gateway.errors import Refusal


class TokenBucket:
    """A key's allowance of tokens. It can go into debt, since a request's cost is known only once it has run."""

    def __init__(self, per_minute: int, clock: Callable[[], float]) -> None:
        self._per_minute, self._clock = per_minute, clock
        self._balance, self._updated = float(per_minute), clock()

    def spend(self, tokens: int) -> None:
        self._refill()
        self._balance -= tokens

    def check(self) -> None:
        self._refill()
        if self._balance < 1:
            seconds = math.ceil(60 * (1 - self._balance) / self._per_minute)
            raise _exhausted(f"This API key has used its {self._per_minute:,} tokens a minute", f"in {seconds} s")

    def _refill(self) -> None:
        now = self._clock()
        self._balance = min(self._per_minute, self._balance + (now - self._updated) * self._per_minute / 60)
        self._updated = now


class Admission:
    def __init__(
        self, directory: Directory, limits: RequestLimits, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._directory, self._limits, self._clock = directory, limits, clock
        self._by_model: defaultdict[Served, Counter[bytes]] = defaultdict(Counter)
        self._buckets: dict[bytes, TokenBucket] = {}

    @contextmanager
    def admit(self, model: str, tenant: bytes) -> Iterator[Served]:
        """Count a request for the length of the block, or refuse it with RESOURCE_EXHAUSTED."""
        served = self._directory.find(model)
        self._check_key(tenant)
        self._check_model(served, tenant)
        requests = self._by_model[served]
        requests[tenant] += 1
        try:
            with self._directory.track(served):
                yield served
        finally:
            requests[tenant] -= 1
            if not requests[tenant]:
                del requests[tenant]
            if not requests:
                del self._by_model[served]

    def spend(self, tenant: bytes, tokens: int) -> None:
        """Count the tokens of a prompt or an answer against `key_tokens_per_minute`."""
        if bucket := self._buckets.get(tenant):
            bucket.spend(tokens)

    def _check_key(self, tenant: bytes) -> None:
        most, per_minute = self._limits.key_requests, self._limits.key_tokens_per_minute
        if most and sum(requests[tenant] for requests in self._by_model.values()) >= most:
            raise _exhausted(f"This API key has {most} requests already")
        if per_minute:
            self._buckets.setdefault(tenant, TokenBucket(per_minute, self._clock)).check()

    def _check_model(self, served: Served, tenant: bytes) -> None:
        """A full model still takes a key's requests up to an equal share, so that no key can shut out another.

        The keys above their share are refused meanwhile, which brings the total back to the limit.
        """
        most = served.spec.max_requests
        if served.requests < most:
            return
        requests = self._by_model.get(served, Counter())
        share = max(1, most // len(requests.keys() | {tenant}))
        if requests[tenant] >= share:
            raise _exhausted(f"The model has {most} requests already")


def _exhausted(cause: str, when: str = "later") -> Refusal:
    return Refusal(StatusCode.RESOURCE_EXHAUSTED, f"{cause}; try again {when}.")
