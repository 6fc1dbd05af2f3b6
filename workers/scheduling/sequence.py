"""A request's progress through the scheduler."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from shardline.models.contract.blocks import BLOCK_SIZE
from shardline.models.contract.prompt import Span
from shardline.workers.requests import Finish, Request
from shardline.workers.scheduling.plan import Admission


class Sequence:
    def __init__(self, request: Request, context: int, arrival: int) -> None:
        self.request = request
        self.arrival = arrival
        self.order = request.priority, arrival
        """Its place among its tenant's requests. The least is served first and preempted last."""
        self.prompt = request.prompt
        self.tokens = [*self.prompt.token_ids, *request.answer]
        self.most_tokens = min(context, len(self.prompt.token_ids) + request.sampling.max_tokens)
        self.in_flight = 0
        """Samples that are scheduled but not yet in `tokens`."""
        self.scheduled = 0
        """Tokens whose keys are in the cache, or will be once the steps in flight have run."""
        self.row = -1
        self.blocks: list[int] = []
        self.announced_blocks = 0
        """How many of `blocks` the ranks know of. It is 0 until they know that it has its row."""
        self.cross_blocks: list[int] = []
        self.published = 0
        self.cached_tokens: int | None = None
        self._digests: list[bytes] = []
        self._media_in_block: defaultdict[int, list[bytes]] = defaultdict(list)
        for span in self.prompt.spans:
            # Any token may read a cross-attention memory, so that belongs to the first block, and through it to all.
            covered = [0] if self.prompt.cross_length else set((span.positions // BLOCK_SIZE).tolist())
            for block in covered:
                self._media_in_block[block].append(span.key + span.positions[0].tobytes())

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def is_running(self) -> bool:
        return self.row >= 0

    @property
    def is_prefilling(self) -> bool:
        """Whether a running request has more than its newest token left to read."""
        return self.scheduled < len(self.tokens) - 1

    def admission(self) -> Admission:
        answer = self.tokens[len(self.prompt.token_ids) :]
        prompt = replace(self.prompt, pieces={}, seat=self.prompt.seat and self.prompt.seat.hand_over())
        return Admission(self.row, prompt, answer, self.request.sampling, list(self.blocks), self.cross_blocks)

    def finish(self) -> Finish | None:
        if self.tokens[-1] in self.request.sampling.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.most_tokens else None

    def spans_before(self, end: int) -> Iterator[tuple[int, Span]]:
        """The spans that the tokens from `scheduled` to `end` need, each with the first token that needs it."""
        for span in self.prompt.spans if self.scheduled < len(self.prompt.token_ids) else ():
            if span.positions[0] < end and span.positions[-1] >= self.scheduled:
                yield max(self.scheduled, int(span.positions[0])), span

    def digest(self, block: int) -> bytes:
        """Names everything that a full block's keys depend on."""
        for index in range(len(self._digests), block + 1):
            before = self._digests[-1] if index else self._root()
            tokens = array("i", self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]).tobytes()
            self._digests.append(hashlib.sha256(b"".join([before, tokens, *self._media_in_block[index]])).digest())
        return self._digests[block]

    def _root(self) -> bytes:
        tenant, adapter = hashlib.sha256(self.request.tenant).digest(), self.prompt.adapter
        return hashlib.sha256(tenant + (adapter.digest.encode() if adapter else b"")).digest()
