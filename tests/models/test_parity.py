"""Every family answers as its reference does, however it is sharded and scheduled."""

import itertools
from functools import cache

import pytest

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.registry import load_prompter
from tests.families import SUBJECTS
from tests.support.parity import TOKENS, assert_answers, cases_of, reschedule, start

each_family = pytest.mark.parametrize("family", SUBJECTS)


@pytest.fixture(scope="module")
def cases(tiny):
    """Our prompt and the reference's answer for each of a family's conversations."""

    @cache
    def of(family):
        subject, folder = SUBJECTS[family], tiny(family)
        return cases_of(load_prompter(folder), subject.reference(folder), *subject.conversations().values())

    return of


@pytest.fixture(scope="class", params=itertools.product(SUBJECTS, [1, 2, 3, 4]), ids="{0[0]}-tp{0[1]}".format)
def started(request, tiny, cases):
    family, tp = request.param
    with start(tiny(family), tp=tp) as engine:
        yield engine, cases(family)


class TestTensorParallel:
    """A class, so that each engine stops before another starts."""

    def test_batched_and_alone(self, started):
        engine, cases = started
        reschedule(engine, prefix_cache=False)
        assert_answers(engine, cases)
        for case in cases:
            assert_answers(engine, [case])

    def test_chunked_and_preempted(self, started):
        engine, cases = started
        # Block 0, and room for two copies of the longest prompt, but not for their answers.
        longest = max(cases, key=lambda case: len(case[0].token_ids) + case[0].cross_length)
        blocks = 2 * (blocks_for(len(longest[0].token_ids)) + blocks_for(longest[0].cross_length)) + 1
        reschedule(engine, prefix_cache=False, step_tokens=13, step_patches=engine.shard.settings.tp, blocks=blocks)
        assert_answers(engine, [longest, longest])
        assert engine.scheduler.preemptions
        assert_answers(engine, [longest, *cases])


@each_family
def test_the_references_answers_are_varied(family, cases):
    for _, expected in cases(family):
        assert len(set(expected.tokens)) >= TOKENS // 3, "the checkpoint is too dull to tell right from wrong"


@each_family
def test_with_a_step_in_flight_and_from_the_prefix_cache(family, tiny, cases):
    with start(tiny(family), step_tokens=29) as engine:
        engine.depth = 2
        assert_answers(engine, cases(family))
        engine.depth = 1
        again = assert_answers(engine, cases(family))
    for outputs, (prompt, _) in zip(again.values(), cases(family), strict=True):
        assert outputs[0].cached_tokens == (len(prompt.token_ids) - 1) // BLOCK_SIZE * BLOCK_SIZE


@each_family
@pytest.mark.parametrize("tp", [2, 3])
def test_tensor_parallel_towers(family, tp, tiny, cases):
    with start(tiny(family), tp=tp, encoder_parallel="tensor") as engine:
        assert_answers(engine, cases(family))


@each_family
@pytest.mark.parametrize("tp", [1, 2])
def test_pipelined(family, tp, tiny, cases):
    with start(tiny(family), tp=tp, pp=2, step_tokens=29) as engine:
        assert_answers(engine, cases(family))
