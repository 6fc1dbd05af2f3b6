"""Holds an engine's answers against a reference's. A case is our prompt with the reference's answer."""

from dataclasses import replace

import torch

from shardline.models.registry import load_prompter
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.scheduling.scheduler import Scheduler
from shardline.workers.settings import EngineSettings
from tests.support.conversations import build_prompt

TOKENS = 24


def start(folder, **settings):
    settings = {"dtype": "float32", "cache_tokens": 8192} | settings
    return local_engine(EngineSettings(model=str(folder), **settings))


def reschedule(engine, prefix_cache=True, **limits):
    """Give an idle engine empty caches and tighter limits, which costs far less than starting another."""
    engine.scheduler = Scheduler(replace(engine.shard.limits, **limits), engine.shard.settings.pp, prefix_cache)


def cases_of(prompter, reference, *conversations, tokens=TOKENS):
    cases = [(build_prompt(prompter, each), reference.answer(each, tokens)) for each in conversations]
    assert [prompt.token_ids for prompt, _ in cases] == [expected.prompt for _, expected in cases]
    return cases


def assert_answers(engine, cases, seats=None):
    """The same greedy tokens, and nearly the same log-probability for every token of the vocabulary."""
    requests = [
        Request(index, replace(prompt), Sampling(max_tokens=len(expected.tokens), logprobs=expected.logits.shape[1]))
        for index, (prompt, expected) in enumerate(cases)
    ]
    assert not seats or all(map(seats.take, requests))
    answers = engine.generate(requests)
    for (index, outputs), (_, expected) in zip(answers.items(), cases, strict=True):
        if seats:
            seats.leave(index)
        assert [output.token for output in outputs] == expected.tokens
        logprobs = torch.tensor([[value for _, value in sorted(output.logprobs.top)] for output in outputs])
        torch.testing.assert_close(logprobs, expected.logits.log_softmax(-1), atol=1e-3, rtol=0)
        chosen = torch.tensor([output.logprobs.chosen for output in outputs])
        torch.testing.assert_close(chosen, logprobs.amax(-1), atol=1e-5, rtol=0)
    assert engine.scheduler.pool.free == engine.scheduler.pool.capacity
    return answers


def assert_parity(subject, folder, conversations, **settings):
    cases = cases_of(load_prompter(folder), subject.reference(folder), *conversations)
    with start(folder, **settings) as engine:
        assert_answers(engine, cases)


def assert_answered(engine, prompts):
    """For media that the reference refuses: each prompt gets its tokens, with log-probabilities that are numbers."""
    sampling = Sampling(max_tokens=2, logprobs=0)
    answers = engine.generate(Request(index, prompt, sampling) for index, prompt in enumerate(prompts))
    chosen = torch.tensor([[output.logprobs.chosen for output in outputs] for outputs in answers.values()])
    assert chosen.shape == (len(prompts), 2)
    assert chosen.isfinite().all()
