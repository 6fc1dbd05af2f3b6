"""The scheduler against a stand-in for the ranks, whose tokens depend on everything in a request's KV blocks."""

import itertools
import random
import zlib
from collections import Counter, deque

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


def random_request(chance, request_id, tenants, priorities):
    """Few distinct prefixes and images, so that requests share blocks and pieces."""
    prompt = Prompt([chance.randrange(2)] * chance.randint(1, 70))
    for start in range(2, len(prompt.token_ids) - 12, 14):
        if chance.random() < 0.5:
            key = bytes([chance.randrange(4)])
            prompt.spans.append(Span(key, np.arange(start, start + 12), 10))
            prompt.pieces[key] = Piece("image", {}, 12, 10)
    sampling = Sampling(max_tokens=chance.randint(1, 40), stop_tokens=frozenset({STOP}))
    tenant, priority = bytes([chance.randrange(tenants)]), chance.randrange(priorities)
    return Request(request_id, prompt, sampling, tenant=tenant, priority=priority)


def undisturbed(request):
    context, answer = contents(request.prompt), []
    while len(answer) < request.sampling.max_tokens and answer[-1:] != [STOP]:
        answer.append(next_token(context + answer))
    return answer


def check_accounts(scheduler):
    for tenant in scheduler._tenants:
        assert tenant.blocks == len({block for each in tenant.running for block in each.blocks})
    assert sum(tenant.blocks for tenant in scheduler._tenants) == scheduler.pool.capacity - scheduler.pool.free


@pytest.mark.parametrize("seed", range(150))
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
    tenants, priorities = chance.choice([(1, 1), (1, 1), (1, 3), (2, 1), (3, 1), (4, 3)])
    requests = [random_request(chance, index, tenants, priorities) for index in range(40)]
    arrivals, answers, live, cancelled = deque(requests), {each.id: [] for each in requests}, [], set()
    steps_as_oldest = steps_without_output = 0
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
        check_accounts(scheduler)
        steps_without_output += bool(live)
        if in_flight and (not plan or len(in_flight) == depth):
            for output in scheduler.settle(in_flight.popleft()):
                assert output.request_id in live
                steps_without_output = 0
                answers[output.request_id].append(output.token)
                if output.finish:
                    live.remove(output.request_id)
        # Preemption never goes in circles.
        assert steps_without_output <= tenants * (depth + 1) * limits.context
        # Among equals, the oldest request never starves: it needs at most a turn for each of its tokens.
        steps_as_oldest = steps_as_oldest + 1 if live and oldest == live[:1] else 0
        assert tenants * priorities > 1 or steps_as_oldest <= (depth + 1) * limits.context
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


class Replica:
    """A scheduler that is stepped as the engine steps it, and whose every token is 5."""

    def __init__(self, stages=1, **limits):
        defaults = {"context": 4096, "batch": 128, "step_tokens": 512, "step_patches": 10, "blocks": 9999}
        self.scheduler = Scheduler(Limits(**defaults | limits, media_rows=10**6), stages)
        self.tokens, self.sizes = Counter(), []
        self._stages, self._in_flight, self._ids = stages, deque(), itertools.count()

    def add(self, length=10, pieces=0, max_tokens=1000, prefix=0, **request):
        """A request whose text and media are its own, after `prefix` tokens that are not."""
        number = next(self._ids)
        spans = [Span(f"{number}.{at}".encode(), np.arange(16 * at, 16 * at + 16), 10) for at in range(pieces)]
        media = {span.key: Piece("video", {}, 16, 10) for span in spans}
        prompt = Prompt([0] * prefix + [number + 1] * (16 * pieces + length), spans, media)
        self.scheduler.add(Request(number, prompt, Sampling(max_tokens=max_tokens), **request))
        return number

    def run(self, steps):
        for _ in range(steps):
            plan = self.scheduler.plan()
            self.sizes.append(len(plan.chunks) if plan else 0)
            if plan:
                self._in_flight.append([Sample(5, None) for chunk in plan.chunks if chunk.samples])
            if self._in_flight and (not plan or len(self._in_flight) == self._stages):
                self.tokens.update(output.request_id for output in self.scheduler.settle(self._in_flight.popleft()))

    def steps_to_first_token(self, request_id):
        for steps in range(1, 2000):
            self.run(1)
            if self.tokens[request_id]:
                return steps
        raise AssertionError("The request starves.")

    def rows(self):
        return Counter(each.request.tenant for each in self.scheduler.running)


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("videos", [1, 2, 300])
def test_a_text_request_does_not_wait_behind_videos(videos, stages):
    replica = Replica(stages, blocks=400)
    first, *_ = [replica.add(pieces=60) for _ in range(videos)]
    replica.run(3)
    assert replica.steps_to_first_token(replica.add()) == stages
    assert replica.steps_to_first_token(first) < 60


def test_a_stream_of_text_requests_does_not_starve_the_videos_that_it_passes():
    replica = Replica(batch=4)
    videos = [replica.add(pieces=10, max_tokens=1) for _ in range(5)]
    for _ in range(100):
        replica.add(max_tokens=8)
        replica.run(1)
    assert all(replica.tokens[video] for video in videos)


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("limits", [{"batch": 16}, {"blocks": 16 * 2 + 1}], ids=["batch", "cache"])
def test_a_pipeline_keeps_its_overlap_when_more_requests_wait_than_can_run(limits, stages):
    replica = Replica(stages, **limits)
    for _ in range(400):
        replica.add(length=17, max_tokens=15)
    replica.run(200)
    assert replica.scheduler.waiting
    assert 0 not in replica.sizes[20:]
    assert sum(replica.sizes[20:]) / 180 > 0.9 * 16 / stages


FLOODS = {
    "batch": ({}, {}),
    "cache": ({"blocks": 400}, {"length": 200}),
    "cache, by a few": ({"blocks": 400}, {"length": 2100}),
    "token budget": ({}, {"length": 4000, "max_tokens": 1}),
    "encoder": ({}, {"pieces": 60}),
}


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("pieces", [0, 1])
@pytest.mark.parametrize("flood", FLOODS)
def test_beside_a_key_with_256_streams_another_gets_its_first_token_within_a_few_steps(flood, pieces, stages):
    limits, request = FLOODS[flood]
    replica = Replica(stages, **limits)
    for _ in range(256):
        replica.add(**request, tenant=b"flood", priority=-5)
    replica.run(40)
    for _ in range(5):
        guest = replica.add(length=100, pieces=pieces, tenant=b"guest")
        assert replica.steps_to_first_token(guest) <= 1 + stages
    replica.run(20 * stages)
    assert replica.tokens[guest] >= 20


def test_a_prompt_that_needs_most_of_the_cache_is_not_starved_by_another_key():
    replica = Replica(blocks=300)
    for _ in range(256):
        replica.add(tenant=b"flood")
    replica.run(30)
    guest = replica.add(length=3500, tenant=b"guest")
    assert replica.steps_to_first_token(guest) <= 10
    replica.run(100)
    assert replica.tokens[guest] == 101


@pytest.mark.parametrize("prefix", [0, 3000])
def test_flooding_keys_settle_at_equal_shares_and_then_preempt_no_more(prefix):
    replica = Replica(batch=60, blocks=2000)
    for tenant in (b"a", b"b", b"c"):
        for _ in range(256):
            replica.add(max_tokens=150, prefix=prefix if tenant == b"a" else 0, tenant=tenant)
        replica.run(45)
    assert replica.rows() == {b"a": 20, b"b": 20, b"c": 20}
    assert replica.scheduler.preemptions == 30 + 20
    replica.run(600)
    assert all(abs(rows - 20) <= 1 for rows in replica.rows().values())
    assert replica.scheduler.preemptions < 100


def test_two_keys_long_prompts_take_turns():
    replica = Replica()
    for _ in range(10):
        replica.add(length=4000, max_tokens=1, tenant=b"a")
    assert replica.steps_to_first_token(replica.add(length=4000, tenant=b"b")) <= 16


@pytest.mark.parametrize("flood", FLOODS)
def test_within_a_key_a_lower_priority_number_goes_first(flood):
    limits, request = FLOODS[flood]
    replica = Replica(**limits)
    for _ in range(256):
        replica.add(**request)
    replica.run(40)
    late = replica.add(length=100, priority=1)
    assert replica.steps_to_first_token(replica.add(length=100, pieces=1, priority=-1)) == 1
    replica.run(20)
    assert flood == "encoder" or not replica.tokens[late]  # Text passes videos that could not start anyway.


def test_one_key_of_equal_priority_is_served_in_order_and_never_preempted_for_a_row():
    replica = Replica(batch=8)
    requests = [replica.add(max_tokens=5) for _ in range(64)]
    replica.run(40)
    assert list(replica.tokens.items()) == [(request, 5) for request in requests]
    assert replica.scheduler.preemptions == 0
