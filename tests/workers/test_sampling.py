"""Sampling, against transformers' logits processors."""

import pytest
import torch
import transformers as hf

from shardline.models.kernels.plain.sampling import gumbel, sample
from shardline.models.registry import load_prompter
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.settings import EngineSettings
from tests.families import SUBJECTS
from tests.support.conversations import CASES, build_prompt
from tests.support.tokenizing import VOCAB


def draw(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    keys = torch.randint(-(2**31), 2**31, (len(logits), 2), generator=torch.Generator().manual_seed(0)).int()
    return sample(
        logits, *(torch.full((len(logits),), value) for value in (temperature, top_k, top_p, min_p)), keys
    ), keys


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 0, 1.0, 0.0), (0.5, 7, 1.0, 0.0), (2.0, 0, 0.3, 0.0), (1.0, 0, 1.0, 0.2), (1.5, 20, 0.8, 0.05)],
)
def test_the_draw_is_from_what_transformers_keeps(temperature, top_k, top_p, min_p):
    logits = 2 * torch.randn(400, 100, generator=torch.Generator().manual_seed(1))
    tokens, keys = draw(logits, temperature, top_k, top_p, min_p)
    filters = [hf.TemperatureLogitsWarper(temperature), hf.TopKLogitsWarper(top_k or 100), hf.TopPLogitsWarper(top_p)]
    kept = hf.LogitsProcessorList([*filters, hf.MinPLogitsWarper(min_p)])(None, logits)
    assert torch.equal(tokens, (kept + gumbel(keys, 100)).argmax(-1))


def test_tokens_come_as_often_as_their_probability():
    logits = torch.tensor([2.0, 1.0, 0.0, -1.0, -3.0])
    tokens, _ = draw(logits.expand(100_000, -1))
    torch.testing.assert_close(tokens.bincount() / len(tokens), logits.softmax(0), atol=0.005, rtol=0)


@pytest.fixture(scope="module")
def generate(tiny):
    prompt = build_prompt(load_prompter(tiny("llava")), CASES["image"])
    with local_engine(EngineSettings(model=str(tiny("llava")), dtype="float32", cache_tokens=4096)) as engine:

        def run(*samplings, answer=()):
            requests = [Request(index, prompt, sampling, list(answer)) for index, sampling in enumerate(samplings)]
            return list(engine.generate(requests).values())

        yield run


def test_frequency_and_presence_penalties_follow_their_definitions(generate):
    (outputs,) = generate(Sampling(max_tokens=60, logprobs=VOCAB, frequency_penalty=0.4, presence_penalty=-1.5))
    counts = torch.zeros(VOCAB)
    for output in outputs:
        logprobs = torch.tensor([value for _, value in sorted(output.logprobs.top)])
        assert output.token == (logprobs - 0.4 * counts + 1.5 * (counts > 0)).argmax()
        counts[output.token] += 1


def test_repetition_penalty_equals_transformers(generate, tiny):
    reference = SUBJECTS["llava"].reference(tiny("llava"))
    reference.model.generation_config.repetition_penalty = 1.5
    (outputs,) = generate(Sampling(max_tokens=40, repetition_penalty=1.5))
    assert [output.token for output in outputs] == reference.answer(CASES["image"], 40).tokens


def test_a_stream_is_the_same_alone_in_company_and_continued(generate):
    sampling = Sampling(max_tokens=30, temperature=1, top_p=0.9, seed=5, frequency_penalty=0.5)
    company = [Sampling(max_tokens=20), Sampling(max_tokens=9, temperature=2, top_k=3, logprobs=1)]
    tokens = [output.token for output in generate(sampling)[0]]
    assert [output.token for output in generate(*company, sampling)[2]] == tokens
    assert [output.token for output in generate(sampling, answer=tokens[:11])[0]] == tokens[11:]
