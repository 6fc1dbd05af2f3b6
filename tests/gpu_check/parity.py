"""A family's tiny checkpoint answers on the GPU as it does in transformers."""

import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from shardline.models.registry import load_prompter
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.settings import EngineSettings
from tests.families import SUBJECTS
from tests.gpu_check.models import has_fp8, write_tiny
from tests.support import workload
from tests.support.conversations import build_prompt

TOKENS = 16
LIMITS = workload.LIMITS | {"max_batch": 8}


class RotatingMask:
    """Stands in for a schema, so that llguidance is not needed. A GPU only ever sees the masks."""

    is_ready = True

    def __init__(self, request, tokenizer):
        self._tokens = 0

    @property
    def mask(self):
        return bytes([1 << self._tokens % 8]) * 32

    def advance(self, token):
        self._tokens += 1

    def cancel(self):
        pass


def check(job, family):
    masks = mock.patch("shardline.workers.scheduling.scheduler.Constraint", RotatingMask)
    with tempfile.TemporaryDirectory() as folder, masks:
        _check(job, family, write_tiny(family, Path(folder)))


def _check(job, family, folder):
    subject, prompter = SUBJECTS[family], load_prompter(folder)
    conversations = list(subject.conversations().values())
    prompts = [build_prompt(prompter, each) for each in conversations]

    def theirs(dtype, device):
        reference = subject.reference(folder, dtype, device)
        answers = [reference.answer(each, TOKENS) for each in conversations]
        return [(answer.tokens, answer.logits.log_softmax(-1)) for answer in answers]

    exact = theirs(torch.float32, "cpu")
    # The simulation cannot imitate all of transformers' own CUDA code.
    rounded = theirs(torch.bfloat16, "cpu" if job.is_simulated else "cuda")
    sampling = Sampling(max_tokens=TOKENS, logprobs=exact[0][1].shape[1])
    gpus, rounds = torch.cuda.device_count(), workload.rounds_for(subject, folder)
    with local_engine(EngineSettings(model=str(folder), dtype="float32", **LIMITS)) as engine:
        on_cpu = workload.answer(engine, rounds)
    on_gpu = {}

    @cache
    def ours(dtype, tp=1, pp=1, graphs=True, quantize=None):
        settings = EngineSettings(
            model=str(folder), dtype=dtype, tp=tp, pp=pp, cuda_graphs=graphs, quantize=quantize, **LIMITS
        )
        with local_engine(settings, [f"cuda:{rank % gpus}" for rank in range(settings.ranks)]) as engine:
            assert not engine.shard.fallbacks.causes, " ".join(engine.shard.fallbacks.sentences())
            assert bool(engine.shard.runner.graphs) == (graphs and tp <= gpus)
            answers = engine.generate(Request(index, prompt, sampling) for index, prompt in enumerate(prompts))
            if not on_gpu:
                on_gpu.update(workload.answer(engine, rounds))
        return [
            ([each.token for each in outputs], torch.tensor([[p for _, p in sorted(o.logprobs.top)] for o in outputs]))
            for outputs in answers.values()
        ]

    with job.row(f"{family}: float32 equals transformers") as row:
        row.passed(_same(ours("float32"), exact))
    for name in ("sampling and penalties", "adapters", "schemas"):
        with job.row(f"{family}: {name}") as row:
            workload.assert_same_answers(on_gpu[name], on_cpu[name])
            row.passed("the CPU's tokens")
    with job.row(f"{family}: graphs on equals graphs off") as row:
        row.passed(_same(ours("float32"), ours("float32", graphs=False)))
    with job.row(f"{family}: bfloat16 error") as row:
        our_error, their_error = _errors(exact, ours("bfloat16"), rounded)
        row.target, result = "at most 2x", f"{our_error:.4f}, {our_error / their_error:.2f}x that of transformers"
        assert our_error <= 2 * their_error, result
        row.passed(result)
    if has_fp8():
        with job.row(f"{family}: fp8 error") as row:
            # Its three mantissa bits round 16 times as coarsely as bfloat16's seven, in weights and in activations.
            error, wide_error = _errors(exact, ours("bfloat16", quantize="fp8"), ours("bfloat16"))
            row.target, result = "at most 32x", f"{error:.4f}, {error / wide_error:.1f}x that of bfloat16"
            assert error <= 32 * wide_error, result
            row.passed(result)
    tp = min(4, max(2, gpus))  # A tiny checkpoint has four heads.
    with job.row(f"{family}: TP {tp}{' on one card over gloo' if gpus == 1 else ''}") as row:
        row.passed(_same(ours("float32", tp), exact))
    if gpus > 1:
        with job.row(f"{family}: PP 2") as row:
            row.passed(_same(ours("float32", pp=2), exact))


def _same(answers, expected):
    worst = 0.0
    for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(answers, expected, strict=True):
        assert tokens == expected_tokens, f"tokens {tokens}, not {expected_tokens}"
        torch.testing.assert_close(logprobs, expected_logprobs, atol=1e-3, rtol=0)
        worst = max(worst, float((logprobs - expected_logprobs).abs().max()))
    return f"same tokens, logits within {worst:.0e}"


def _errors(exact, *rivals):
    """Each rival's mean error in the log-probabilities, over the steps at which all had read the same tokens."""
    errors = []
    for (tokens, logprobs), *answers in zip(exact, *rivals, strict=True):
        agreed = [all(theirs[step] == token for theirs, _ in answers) for step, token in enumerate(tokens)]
        steps = [*agreed, False].index(False) + 1
        errors.append(torch.stack([(theirs[:steps] - logprobs[:steps]).abs().mean(1) for _, theirs in answers]))
    return torch.cat(errors, 1).mean(1).tolist()
