"""Continuous batching: one token budget a step, shared fairly among tenants, with preemption by recompute."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.errors import InputError
from shardline.workers.grammar import Constraint
from shardline.workers.requests import Output, Request, Sample
from shardline.workers.scheduling.blocks import BlockPool
from shardline.workers.scheduling.media import MediaLedger
from shardline.workers.scheduling.plan import IN_FLIGHT, Chunk, Plan
from shardline.workers.scheduling.sequence import Sequence
from shardline.workers.scheduling.tenants import Tenant, Tenants
from shardline.workers.settings import Limits


@dataclass
class Step:
    """A plan in the making, and what is left of its budgets."""

    tokens: int
    unvisited: int
    """Running requests yet to be considered. Each keeps a token, so that a long prompt does not stall its stream."""
    decodes: int
    """How many more running streams it may take. A pipeline stays full only if each step takes a part of them."""
    samples: int
    """The same for all the requests that sample, the newly admitted included."""
    first_to_prefill: bytes | None = None
    plan: Plan = field(default_factory=Plan)
    chunks: list[tuple[Chunk, Sequence]] = field(default_factory=list)


class Scheduler:
    """Call `settle` once for each plan, in order. Several plans may be in flight."""

    def __init__(
        self, limits: Limits, stages: int = 1, prefix_cache: bool = True, tokenizer: Callable[[], Any] = lambda: None
    ) -> None:
        """`tokenizer` is called, on another thread, for requests that have a schema."""
        self.limits = limits
        self.pool = BlockPool(limits.blocks)
        self.preemptions = 0
        self.steps = 0
        self._stages = stages
        self._prefix_cache = prefix_cache
        self._tenants = Tenants(limits.batch, self.pool)
        self._media = MediaLedger(limits.step_patches, limits.media_rows)
        self._live: dict[int, Sequence] = {}
        self._arrivals = itertools.count()
        self._tokenizer = tokenizer
        self._constraints: dict[int, Constraint] = {}
        self._free_rows = list(reversed(range(limits.batch)))
        self._sampling: deque[list[Sequence]] = deque()

    @property
    def running(self) -> list[Sequence]:
        return list(itertools.chain.from_iterable(tenant.running for tenant in self._tenants))

    @property
    def waiting(self) -> list[Sequence]:
        return list(itertools.chain.from_iterable(tenant.waiting for tenant in self._tenants))

    def add(self, request: Request) -> None:
        context, length = self.limits.context_for(request.prompt), len(request.prompt.token_ids) + len(request.answer)
        if length >= context:
            raise InputError(f"The prompt has {length} tokens, which leaves no room in a context of {max(0, context)}.")
        sequence = Sequence(request, context, next(self._arrivals))
        self._live[request.id] = sequence
        self._tenants.of(sequence).enqueue(sequence)
        if request.sampling.json_schema:
            self._constraints[request.id] = Constraint(request, self._tokenizer)

    def cancel(self, request_id: int) -> None:
        if constraint := self._constraints.pop(request_id, None):
            constraint.cancel()
        if sequence := self._live.pop(request_id, None):
            tenant = self._tenants.of(sequence)
            if sequence.is_running:
                self._release(sequence)
            else:
                tenant.waiting.remove(sequence)
            self._tenants.drop_if_idle(tenant)

    def end_stuck(self) -> list[Output]:
        """End the requests whose schemas allow no next token."""
        stuck = [request_id for request_id, each in self._constraints.items() if each.is_ready and not each.mask]
        for request_id in stuck:
            self.cancel(request_id)
        return [Output(request_id, -1, None, "stuck", 0) for request_id in stuck]

    def plan(self) -> Plan | None:
        """The next step, or None if no request can advance now.

        All preemption comes first, so that no request loses blocks that this step writes. Then each tenant in turn
        spends the step's budgets in two passes: on its running requests, and on those that wait.
        """
        has_room = self._grow_running()
        has_room &= self._admit_overdue()
        step, tenants = self._begin_step(), self._tenants.by_turn()
        for tenant in tenants:
            self._schedule_running(tenant, step)
            if has_room:
                self._schedule_waiting(tenant, step)
        if not step.chunks:
            return None
        # Streams get their tokens whoever leads, so a turn is used up by the tenant that first read a prompt.
        self._tenants.end_turn(tenants[0].name if step.first_to_prefill is None else step.first_to_prefill)
        return self._end_step(step)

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

    def _grow_running(self) -> bool:
        """Give each running request a block for its next token. False if that took a preemption."""
        preemptions = self.preemptions
        for sequence in [each for each in self.running if each.scheduled == len(each.blocks) * BLOCK_SIZE]:
            if sequence.scheduled == sequence.most_tokens - 1:
                continue  # Its last token is in flight.
            while sequence.is_running and not self.pool.free:
                self._preempt(self._tenants.victim())
            if sequence.is_running:
                sequence.blocks += self._take_blocks(sequence, 1) or []
        return self.preemptions == preemptions

    def _admit_overdue(self) -> bool:
        """Admit each tenant's first waiting request, preempting for it where its share or its priority allows.

        False if one does not fit. Nothing else is admitted then, so that the room that comes free is kept for it.
        """
        for tenant in self._tenants.by_share():
            if not tenant.waiting:
                continue
            sequence = tenant.waiting[0]
            has_rivals = len(self._tenants) > 1 or tenant.has_lower_priority_running(sequence)
            if not has_rivals or tenant.is_prefilling_ahead_of(sequence):
                continue  # It could not begin any sooner.
            while not self._admit(sequence):
                if sequence.in_flight or not (victim := self._tenants.victim_for(sequence)):
                    return False
                self._preempt(victim)
        return True

    def _begin_step(self) -> Step:
        running = self.limits.batch - len(self._free_rows)
        could_run = min(len(self._live), self.limits.batch)
        return Step(
            tokens=self.limits.step_tokens,
            unvisited=running,
            decodes=math.ceil(running / self._stages),
            samples=math.ceil(could_run / self._stages),
        )

    def _schedule_running(self, tenant: Tenant, step: Step) -> None:
        for sequence in tenant.running:
            if not step.tokens:
                return
            step.unvisited -= 1
            if sequence.is_prefilling:
                self._prefill(sequence, step)
            elif step.decodes and self._add_chunk(sequence, sequence.scheduled + 1, step):
                step.decodes -= 1

    def _schedule_waiting(self, tenant: Tenant, step: Step) -> None:
        for sequence in list(tenant.waiting):
            if step.tokens <= step.unvisited or step.samples <= 0 or not self._free_rows:
                return
            if self._media.is_spent and self._needs_encoder(sequence):
                continue  # It would hold blocks and do nothing, so requests that need no encoder go ahead of it.
            if not self._admit(sequence):
                return
            self._prefill(sequence, step)

    def _end_step(self, step: Step) -> Plan:
        self.steps += 1
        plan = step.plan
        plan.encode, plan.forget = self._media.close_step()
        step.chunks.sort(key=lambda pair: (len(pair[0].token_ids), pair[0].start))
        plan.chunks = [chunk for chunk, _ in step.chunks]
        self._sampling.append([sequence for chunk, sequence in step.chunks if chunk.samples])
        return plan

    def _prefill(self, sequence: Sequence, step: Step) -> None:
        """Add as much of a prompt as the step can afford."""
        end = min(len(sequence.tokens), sequence.scheduled + max(1, step.tokens - step.unvisited))
        if self._add_chunk(sequence, end, step) and step.first_to_prefill is None:
            step.first_to_prefill = sequence.request.tenant

    def _add_chunk(self, sequence: Sequence, end: int, step: Step) -> bool:
        """Add a request's tokens up to `end`, or as far as the encoder's budget goes. False if it cannot advance."""
        start, constraint = sequence.scheduled, self._constraints.get(sequence.request.id)
        if sequence.in_flight and (self._stages > 1 or constraint or end >= sequence.most_tokens):
            # A pipeline's first stage cannot see the token in flight, a mask depends on it, or it is the last.
            return False
        if constraint and not (constraint.is_ready and constraint.mask):
            return False
        if sequence.prompt.spans and (end := self._encodable(sequence, end)) == start:
            return False
        if not sequence.announced_blocks:
            step.plan.admissions.append(sequence.admission())
            sequence.announced_blocks = len(sequence.blocks)
        new_blocks = sequence.blocks[sequence.announced_blocks :]
        sequence.announced_blocks += len(new_blocks)
        sequence.scheduled = end
        if self._prefix_cache:
            self._publish(sequence)
        samples = end == sequence.length
        if samples:
            sequence.in_flight += 1
            step.samples -= 1
            if constraint:
                step.plan.masks[sequence.row] = constraint.mask
        step.tokens -= end - start
        chunk = Chunk(sequence.row, start, sequence.tokens[start:end] or [IN_FLIGHT], new_blocks, samples)
        step.chunks.append((chunk, sequence))
        return True

    def _encodable(self, sequence: Sequence, end: int) -> int:
        """How far towards `end` the sequence gets on this step's encoder budget."""
        prompt = sequence.prompt
        if prompt.cross_length:
            # The whole memory is written with the first chunk.
            return end if sequence.announced_blocks or self._media.provide_memory(prompt) else sequence.scheduled
        for position, span in sequence.spans_before(end):
            if not self._media.provide(span.key, prompt.pieces[span.key]):
                return position
        return end

    def _needs_encoder(self, sequence: Sequence) -> bool:
        """Whether a waiting request's last piece is in neither cache. Looking no further keeps a long queue cheap."""
        prompt = sequence.prompt
        if prompt.cross_length or not prompt.spans:
            return bool(prompt.cross_length)
        span = prompt.spans[-1]
        if self._media.holds(span.key):
            return False
        block = int(span.positions[-1]) // BLOCK_SIZE
        return block >= self._reusable_blocks(sequence) or not self.pool.find([sequence.digest(block)])

    def _reusable_blocks(self, sequence: Sequence) -> int:
        """How many of its blocks could come from the prefix cache. The last token always runs, for its logits."""
        return (len(sequence.tokens) - 1) // BLOCK_SIZE if self._prefix_cache else 0

    def _publish(self, sequence: Sequence) -> None:
        # Steps run in order and write keys before they attend, so a block can be shared as soon as it is scheduled.
        full = min(sequence.scheduled, len(sequence.tokens)) // BLOCK_SIZE
        for index in range(sequence.published, full):
            self.pool.publish(sequence.blocks[index], sequence.digest(index))
        sequence.published = full

    def _admit(self, sequence: Sequence) -> bool:
        """Give a waiting request a row, and blocks for all the tokens that it has. False if it does not fit."""
        if not self._free_rows or sequence.in_flight:
            return False
        prompt, own = sequence.prompt, blocks_for(len(sequence.tokens))
        shared = self.pool.find(map(sequence.digest, range(self._reusable_blocks(sequence))))
        blocks = self._take_blocks(sequence, own - len(shared) + blocks_for(prompt.cross_length), shared)
        if blocks is None:
            return False
        sequence.blocks, sequence.cross_blocks = blocks[:own], blocks[own:]
        sequence.published, sequence.scheduled = len(shared), len(shared) * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.scheduled, len(prompt.token_ids))
        sequence.row, sequence.announced_blocks = self._free_rows.pop(), 0
        self._tenants.of(sequence).start(sequence)
        return True

    def _take_blocks(self, sequence: Sequence, count: int, shared: Iterable[int] = ()) -> list[int] | None:
        free = self.pool.free
        blocks = self.pool.take(count, shared)
        self._tenants.of(sequence).blocks += free - self.pool.free
        return blocks

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._tenants.of(sequence).enqueue(sequence)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        """Take back a running request's row and blocks."""
        tenant, free = self._tenants.of(sequence), self.pool.free
        tenant.running.remove(sequence)
        self.pool.release(sequence.blocks + sequence.cross_blocks)
        tenant.blocks -= self.pool.free - free
        self._free_rows.append(sequence.row)
        sequence.row = -1
