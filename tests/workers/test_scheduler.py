"""The scheduler against a stand-in for the ranks, whose tokens depend on everything in a request's KV blocks."""

import random
import zlib
from collections import deque

import numpy as np
import pytest

from shardline.models.contract.blocks import BLOCK_SIZE
from shardline.models.contract.prompt import Piece, Prompt, Span
from shardline.models.errors import InputError
from shardline.workers.requests import Request, Sample, Sampling
from shardline.workers.scheduling.plan import IN_FLIGHT
from shardline.workers.scheduling.scheduler import Scheduler
from shardline.workers.settings import Limits

STOP = 0


def next_token(context):
    return zlib.crc32(repr(context).encode()) % 23


def contents(prompt):
    media = {int(position): span.key for span in prompt.spans for position in span.positions}
    return [media.get(position, token) for position, token in enumerate(prompt.token_ids)]


class Ranks:
    def __init__(self, limits):
        self.limits, self.slots, self.rows, self.encoded, self.sampled = limits, {}, {}, set(), {}

    def run(self, plan):
        assert sum(len(chunk.token_ids) for chunk in plan.chunks) <= self.limits.step_tokens
        assert len(plan.encode) == 1 or sum(piece.cost for piece in plan.encode.values()) <= self.limits.step_patches
        self.encoded |= plan.encode.keys()
        self.rows |= {each.row: (contents(each.prompt), list(each.blocks)) for each in plan.admissions}
        for chunk in plan.chunks:
            prompt, blocks = self.rows[chunk.row]
            blocks += chunk.new_blocks
            for position, token in enumerate(chunk.token_ids, chunk.start):
                value = self.sampled[chunk.row] if token == IN_FLIGHT else token
                if position < len(prompt) and isinstance(prompt[position], bytes):
                    value = prompt[position]
                    assert value in self.encoded
                self.slots[blocks[position // BLOCK_SIZE], position % BLOCK_SIZE] = value
        self.encoded -= set(plan.forget)
        sampling = [chunk for chunk in plan.chunks if chunk.samples]
        for chunk in sampling:
            blocks, length = self.rows[chunk.row][1], chunk.start + len(chunk.token_ids)
            context = [self.slots[blocks[at // BLOCK_SIZE], at % BLOCK_SIZE] for at in range(length)]
            self.sampled[chunk.row] = next_token(context)
        return [Sample(self.sampled[chunk.row], None) for chunk in sampling]


def random_request(chance, request_id):
    """Few distinct prefixes and images, so that requests share blocks and pieces."""
    prompt = Prompt([chance.randrange(2)] * chance.randint(1, 70))
    for start in range(2, len(prompt.token_ids) - 12, 14):
        if chance.random() < 0.5:
            key = bytes([chance.randrange(4)])
            prompt.spans.append(Span(key, np.arange(start, start + 12), 10))
            prompt.pieces[key] = Piece("image", {}, 12, 10)
    return Request(request_id, prompt, Sampling(max_tokens=chance.randint(1, 40), stop_tokens=frozenset({STOP})))


def undisturbed(request):
    context, answer = contents(request.prompt), []
    while len(answer) < request.sampling.max_tokens and answer[-1:] != [STOP]:
        answer.append(next_token(context + answer))
    return answer


@pytest.mark.parametrize("seed", range(60))
def test_under_random_arrivals_and_cancellations_all_end_right_and_every_block_returns(seed):
    chance = random.Random(seed)
    limits = Limits(
        context=112,
        batch=chance.randint(1, 8),
        step_tokens=chance.choice([1, 5, 16, 200]),
        step_patches=chance.choice([1, 20]),
        blocks=chance.choice([8, 12, 60]),
        media_rows=chance.choice([12, 1000]),
    )
    stages, depth = chance.choice([(1, 1), (1, 2), (2, 2), (3, 3)])
    scheduler, ranks, in_flight = Scheduler(limits, stages, prefix_cache=seed % 3 > 0), Ranks(limits), deque()
    requests = [random_request(chance, index) for index in range(40)]
    arrivals, answers, live, cancelled = deque(requests), {each.id: [] for each in requests}, [], set()
    steps_as_oldest = 0
    while arrivals or live or in_flight:
        while arrivals and chance.random() < 0.3:
            live.append(arrivals[0].id)
            scheduler.add(arrivals.popleft())
        oldest = live[:1]
        if live and chance.random() < 0.02:
            cancelled.add(victim := live.pop(chance.randrange(len(live))))
            scheduler.cancel(victim)
        if plan := scheduler.plan():
            in_flight.append(ranks.run(plan))
        if in_flight and (not plan or len(in_flight) == depth):
            for output in scheduler.settle(in_flight.popleft()):
                assert output.request_id in live
                answers[output.request_id].append(output.token)
                if output.finish:
                    live.remove(output.request_id)
        # The oldest request never starves: it needs at most a turn for each of its tokens.
        steps_as_oldest = steps_as_oldest + 1 if live and oldest == live[:1] else 0
        assert steps_as_oldest <= (depth + 1) * limits.context
    for request in requests:
        answer, expected = answers[request.id], undisturbed(request)
        assert answer == (expected[: len(answer)] if request.id in cancelled else expected)
    assert (scheduler.pool.free, scheduler.running, list(scheduler.waiting)) == (limits.blocks - 1, [], [])


def roomy():
    return Scheduler(Limits(context=999, batch=8, step_tokens=64, step_patches=10, blocks=99, media_rows=999))


def test_tenants_share_no_prefix():
    scheduler, cached = roomy(), []
    for request_id, tenant in enumerate([b"a", b"b", b"a"]):
        scheduler.add(Request(request_id, Prompt([1] * 40), Sampling(max_tokens=1), tenant=tenant))
        scheduler.plan()
        cached += [output.cached_tokens for output in scheduler.settle([Sample(5, None)])]
    assert cached == [0, 0, 32]


def test_a_large_image_is_encoded_a_tile_a_step_beside_running_streams():
    scheduler = roomy()
    spans = [Span(bytes([tile]), np.arange(4 * tile, 4 * tile + 4), 10) for tile in range(13)]
    tiled = Prompt([1] * 53, spans, {span.key: Piece("image", {}, 4, 10) for span in spans})
    scheduler.add(Request(0, Prompt([2]), Sampling(max_tokens=99)))
    for request_id in (1, 2):
        scheduler.add(Request(request_id, tiled, Sampling(max_tokens=1)))
    encoded = []
    for _ in range(20):
        plan = scheduler.plan()
        encoded.append(len(plan.encode))
        outputs = scheduler.settle([Sample(5, None) for chunk in plan.chunks if chunk.samples])
        assert 0 in [output.request_id for output in outputs]
    assert encoded == [1] * 13 + [0] * 7


def test_a_prompt_that_fills_the_context_is_refused():
    with pytest.raises(InputError, match="999 tokens, which leaves no room in a context of 999"):
        roomy().add(Request(0, Prompt([1] * 999), Sampling(max_tokens=1)))
