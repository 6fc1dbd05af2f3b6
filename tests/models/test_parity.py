"""Every family answers as its reference does, however it is sharded and scheduled."""

from functools import cache

import pytest
import torch

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.registry import load_prompter
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.settings import EngineSettings
from tests.families import SUBJECTS
from tests.support.conversations import build_prompt

TOKENS = 24

each_family = pytest.mark.parametrize("family", SUBJECTS)


@pytest.fixture(scope="module")
def cases(tiny):
    """Our prompt and the reference's answer for each of a family's conversations."""

    @cache
    def of(family):
        subject, folder = SUBJECTS[family], tiny(family)
        prompter, reference = load_prompter(folder), subject.reference(folder)
        return [
            (build_prompt(prompter, each), reference.answer(each, TOKENS)) for each in subject.conversations().values()
        ]

    return of


def start(folder, **settings):
    return local_engine(EngineSettings(model=str(folder), dtype="float32", **{"cache_tokens": 8192} | settings))


def assert_answers(engine, cases):
    sampling = Sampling(max_tokens=TOKENS, logprobs=cases[0][1].logits.shape[1])
    answers = engine.generate(Request(index, prompt, sampling) for index, (prompt, _) in enumerate(cases))
    for outputs, (_, expected) in zip(answers.values(), cases, strict=True):
        assert [output.token for output in outputs] == expected.tokens
        logprobs = torch.tensor([[value for _, value in sorted(output.logprobs.top)] for output in outputs])
        torch.testing.assert_close(logprobs, expected.logits.log_softmax(-1), atol=1e-3, rtol=0)
    assert engine.scheduler.pool.free == engine.scheduler.pool.capacity
    return answers


@each_family
def test_prompts_equal_the_references(family, cases):
    for prompt, expected in cases(family):
        assert prompt.token_ids == expected.prompt
        assert len(set(expected.tokens)) >= TOKENS // 3, "the checkpoint is too dull to tell right from wrong"


@each_family
@pytest.mark.parametrize("tp", [1, 2, 3, 4])
def test_batched_and_alone(family, tp, tiny, cases):
    with start(tiny(family), tp=tp, prefix_cache=False) as engine:
        assert_answers(engine, cases(family))
        for case in cases(family):
            assert_answers(engine, [case])


@each_family
@pytest.mark.parametrize("tp", [1, 2, 3, 4])
def test_chunked_and_preempted(family, tp, tiny, cases):
    # Room for two copies of the longest prompt, but not for their answers.
    longest = max(cases(family), key=lambda case: len(case[0].token_ids) + case[0].cross_length)
    blocks = 2 * (blocks_for(len(longest[0].token_ids)) + blocks_for(longest[0].cross_length)) + 1
    limits = {"step_tokens": 13, "step_patches": 1, "cache_tokens": blocks * BLOCK_SIZE, "prefix_cache": False}
    with start(tiny(family), tp=tp, **limits) as engine:
        assert_answers(engine, [longest, longest, *cases(family)])
        assert engine.scheduler.preemptions


@each_family
def test_with_a_step_in_flight(family, tiny, cases):
    with start(tiny(family), step_tokens=29) as engine:
        engine.depth = 2
        assert_answers(engine, cases(family))


@each_family
def test_from_the_prefix_cache(family, tiny, cases):
    with start(tiny(family)) as engine:
        assert_answers(engine, cases(family))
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
