"""Requests that between them use every part of the engine, to hold one engine's answers against another's."""

import json
from dataclasses import replace

import numpy as np

from shardline.models.adapters.reading import adaptable
from shardline.models.contract.prompt import Adapter, Seat
from shardline.models.loading.shapes import outline
from shardline.models.registry import load_prompter
from shardline.workers.requests import Request, Sampling
from tests.support.conversations import build_prompt

LIMITS = {"cache_tokens": 8192, "max_batch": 4, "step_tokens": 160, "step_patches": 256}
SAMPLINGS = [
    {},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 1},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2},
]
SCHEMA = {"type": "array", "items": {"enum": ["red", 3]}, "minItems": 3}
ADAPTER_RANK = 4


def rounds_for(subject, folder):
    """Return lists of requests by name. Each list is served as one batch, which grows and shrinks."""
    prompter = load_prompter(folder)
    prompts = [build_prompt(prompter, each) for each in subject.conversations().values()]

    def requests(*pairs):
        return [
            Request(index, prompt, Sampling(max_tokens=4 + index, logprobs=0, **sampling))
            for index, (prompt, sampling) in enumerate(pairs)
        ]

    first, second = (_random_adapter(folder, seat) for seat in range(2))
    schema = {"json_schema": json.dumps(SCHEMA), "stop_tokens": frozenset({prompter.tokenizer.eos_token_id})}
    return {
        "sampling and penalties": requests(*((prompt, SAMPLINGS[i % 3]) for i, prompt in enumerate(prompts))),
        # Text comes alone here, after steps that may have had cross-attention.
        "text alone": requests((prompts[0], {})),
        "adapters": requests((prompts[0], {}), (replace(prompts[1], **first), {}), (replace(prompts[0], **second), {})),
        "schemas": requests((prompts[1], {}), (prompts[0], schema)),
    }


def _random_adapter(folder, seat):
    """Return the fields of a prompt that has a random adapter on every layer that takes one."""
    random, (model,) = np.random.default_rng(seat), outline(folder, 1, 1)
    shapes = {cut.name: cut.shape for _, cuts in adaptable(model) for cut in cuts}
    factors = {
        name: tuple(
            random.normal(0, 0.05, each).astype("f4") for each in [(ADAPTER_RANK, inputs), (outputs, ADAPTER_RANK)]
        )
        for name, (outputs, inputs) in shapes.items()
    }
    return {"adapter": Adapter("", f"random {seat}"), "seat": Seat(seat, factors)}


def answer(engine, rounds):
    """Return each round's answers, as tokens with their log-probabilities. The rounds can be used again."""
    answers = {}
    for name, requests in rounds.items():
        # An engine takes an adapter's factors out of its seat.
        prompts = [replace(each.prompt, seat=each.prompt.seat and replace(each.prompt.seat)) for each in requests]
        outputs = engine.generate(replace(each, prompt=prompt) for each, prompt in zip(requests, prompts, strict=True))
        answers[name] = [[(each.token, each.logprobs.chosen) for each in tokens] for tokens in outputs.values()]
    return answers


def assert_same_answers(answers, expected):
    """Require the same tokens, with log-probabilities that differ only by float32's rounding."""
    assert len(answers) == len(expected)
    for ours, theirs in zip(answers, expected, strict=True):
        tokens, expected_tokens = ([token for token, _ in each] for each in (ours, theirs))
        assert tokens == expected_tokens, f"tokens {tokens}, not {expected_tokens}"
        np.testing.assert_allclose([p for _, p in ours], [p for _, p in theirs], atol=1e-3, rtol=0)
