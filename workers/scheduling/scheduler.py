"""Continuous batching: one token budget a step, first come first served, preemption by recompute."""

from collections import deque
from collections.abc import Callable
from typing import Any

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.errors import InputError
from shardline.workers.grammar import Constraint
from shardline.workers.requests import Output, Request, Sample
from shardline.workers.scheduling.blocks import BlockPool
from shardline.workers.scheduling.media import MediaLedger
from shardline.workers.scheduling.plan import IN_FLIGHT, Chunk, Plan
from shardline.workers.scheduling.sequence import Sequence
from shardline.workers.settings import Limits


class Scheduler:
    """Call `settle` once for each plan, in order. Several plans may be in flight."""

    def __init__(
        self, limits: Limits, stages: int = 1, prefix_cache: bool = True, tokenizer: Callable[[], Any] = lambda: None
    ) -> None:
        """`tokenizer` is called, on another thread, for requests that have a schema."""
        self.limits = limits
        self.pool = BlockPool(limits.blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._stages = stages
        self._prefix_cache = prefix_cache
        self._media = MediaLedger(limits.step_patches, limits.media_rows)
        self._live: dict[int, Sequence] = {}
        self._tokenizer = tokenizer
        self._constraints: dict[int, Constraint] = {}
        self._free_rows = list(reversed(range(limits.batch)))
        self._sampling: deque[list[Sequence]] = deque()

    def add(self, request: Request) -> None:
        context, length = self.limits.context_for(request.prompt), len(request.prompt.token_ids) + len(request.answer)
        if length >= context:
            raise InputError(f"The prompt has {length} tokens, which leaves no room in a context of {max(0, context)}.")
        sequence = Sequence(request, context)
        self._live[request.id] = sequence
        self.waiting.append(sequence)
        if request.sampling.json_schema:
            self._constraints[request.id] = Constraint(request, self._tokenizer)

    def cancel(self, request_id: int) -> None:
        if constraint := self._constraints.pop(request_id, None):
            constraint.cancel()
        if sequence := self._live.pop(request_id, None):
            if sequence.row < 0:
                self.waiting.remove(sequence)
            else:
                self._evict(sequence)

    def end_stuck(self) -> list[Output]:
        """End the requests whose schemas allow no next token."""
        stuck = [request_id for request_id, each in self._constraints.items() if each.is_ready and not each.mask]
        for request_id in stuck:
            self.cancel(request_id)
        return [Output(request_id, -1, None, "stuck", 0) for request_id in stuck]

    def plan(self) -> Plan | None:
        plan, chunks = Plan(), list[tuple[Chunk, Sequence]]()
        budget, preemptions = self.limits.step_tokens, self.preemptions
        # A pipeline stays full only if each of its steps takes a part of the requests.
        most_chunks = -(-len(self._live) // self._stages)
        index = 0
        while budget and len(chunks) < most_chunks:
            if index >= len(self.running) and (self.preemptions > preemptions or not self._admit()):
                break
            sequence = self.running[index]
            index += 1
            constraint = self._constraints.get(sequence.request.id)
            if constraint and (sequence.in_flight or not constraint.is_ready or not constraint.mask):
                continue  # Its next mask depends on the token in flight.
            # Each later request keeps a token of the budget, so that a long prompt does not stall their streams.
            if chunk := self._advance(sequence, max(1, budget - (len(self.running) - index)), plan):
                chunks.append((chunk, sequence))
                budget -= len(chunk.token_ids)
                if constraint and chunk.samples:
                    plan.masks[chunk.row] = constraint.mask
            elif sequence.row < 0 or (index == len(self.running) and sequence.scheduled < len(sequence.tokens)):
                break  # Out of blocks or of encoder budget, so admitting more would gain nothing.
        if not chunks:
            return None
        plan.encode, plan.forget = self._media.close_step()
        chunks.sort(key=lambda pair: (len(pair[0].token_ids), pair[0].start))
        plan.chunks = [chunk for chunk, _ in chunks]
        self._sampling.append([sequence for chunk, sequence in chunks if chunk.samples])
        return plan

    def settle(self, samples: list[Sample]) -> list[Output]:
        """Take the samples of the oldest plan in flight."""
        outputs = []
        for sequence, (token, logprobs) in zip(self._sampling.popleft(), samples, strict=True):
            request_id = sequence.request.id
            if self._live.get(request_id) is not sequence:
                continue
            sequence.in_flight -= 1
            sequence.tokens.append(token)
            finish = sequence.finish()
            outputs.append(Output(request_id, token, logprobs, finish, sequence.cached_tokens or 0))
            if finish:
                self.cancel(request_id)
            elif constraint := self._constraints.get(request_id):
                constraint.advance(token)
        return outputs

    def _admit(self) -> bool:
        if not self.waiting or not self._free_rows or self.waiting[0].in_flight:
            return False
        sequence = self.waiting[0]
        prompt, length = sequence.prompt, len(sequence.tokens)
        # The last token always runs, for its logits.
        shared = self.pool.find(map(sequence.digest, range((length - 1) // BLOCK_SIZE if self._prefix_cache else 0)))
        own = blocks_for(length)
        blocks = self.pool.take(own - len(shared) + blocks_for(prompt.cross_length), shared)
        if blocks is None:
            return False
        sequence.blocks, sequence.cross_blocks = blocks[:own], blocks[own:]
        sequence.published, sequence.scheduled = len(shared), len(shared) * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.scheduled, len(prompt.token_ids))
        self.running.append(self.waiting.popleft())
        sequence.row = self._free_rows.pop()
        sequence.announced = False
        return True

    def _advance(self, sequence: Sequence, budget: int, plan: Plan) -> Chunk | None:
        # A pipeline samples on its last stage, where the first cannot see the token.
        known = sequence.length if self._stages == 1 else len(sequence.tokens)
        start, end = sequence.scheduled, min(known, sequence.scheduled + budget, sequence.most_tokens - 1)
        if end <= start or (end := self._encodable(sequence, end)) == start:
            return None
        while (new_blocks := self.pool.take(max(0, blocks_for(end) - len(sequence.blocks)))) is None:
            youngest = self.running[-1]
            self._evict(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return None
        if not sequence.announced:
            plan.admissions.append(sequence.admission())
            sequence.announced = True
        sequence.blocks += new_blocks
        sequence.scheduled = end
        if self._prefix_cache:
            self._publish(sequence)
        samples = end == sequence.length
        sequence.in_flight += samples
        return Chunk(sequence.row, start, sequence.tokens[start:end] or [IN_FLIGHT], new_blocks, samples)

    def _encodable(self, sequence: Sequence, end: int) -> int:
        """How far towards `end` the sequence gets on this step's encoder budget."""
        pieces = sequence.prompt.pieces
        if sequence.prompt.cross_length:
            # The whole memory is written with the first chunk.
            return end if sequence.announced or self._media.provide_memory(sequence.prompt) else sequence.scheduled
        blocked = (at for at, span in sequence.spans_before(end) if not self._media.provide(span.key, pieces[span.key]))
        return next(blocked, end)

    def _publish(self, sequence: Sequence) -> None:
        # Steps run in order and write keys before they attend, so a block can be shared as soon as it is scheduled.
        full = min(sequence.scheduled, len(sequence.tokens)) // BLOCK_SIZE
        for index in range(sequence.published, full):
            self.pool.publish(sequence.blocks[index], sequence.digest(index))
        sequence.published = full

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.blocks + sequence.cross_blocks)
        self._free_rows.append(sequence.row)
        sequence.row = -1
