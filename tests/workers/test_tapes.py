"""On a CPU with default settings, replayed decode steps equal eager ones, bit for bit, and stay near float32's."""

import statistics
from itertools import takewhile
from unittest import mock

import pytest
import torch

from shardline.models import kernels
from shardline.models.kernels.cpu import Tape
from shardline.models.registry import load_prompter
from shardline.workers import local
from shardline.workers.collectives import shared_memory
from shardline.workers.collectives.distributed import DistributedGroup
from shardline.workers.execution import tapes
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.scheduling.seats import Seats
from shardline.workers.settings import EngineSettings
from tests.families import SUBJECTS
from tests.support.adapters import DECODER, adapt, declared
from tests.support.conversations import build_prompt

MOSTLY_PYTORCH = {"ernie", "fuyu", "gemma3n", "qwen3_vl_moe"}
"""Their tapes are not worth keeping."""


def answers(engine, prompts):
    """More than fit at once and of different lengths, so that one tape serves different requests."""
    requests = (
        Request(index, prompt, Sampling(max_tokens=40 - 3 * index, logprobs=0, temperature=1, seed=index))
        for index, prompt in enumerate(prompts[:8])
    )
    return [[(each.token, each.logprobs.chosen) for each in answer] for answer in engine.generate(requests).values()]


def start(folder, **settings):
    limits = {"max_batch": 3, "cache_tokens": 8192, "prefix_cache": False}
    return local_engine(EngineSettings(model=str(folder), **limits, **settings))


def prompts_of(family, folder):
    prompter = load_prompter(folder)
    return [build_prompt(prompter, each) for each in SUBJECTS[family].conversations().values()]


def replayed_answers(engine, prompts, is_taped=True):
    with mock.patch.object(tapes, "TABLE_BLOCKS", 2):
        with mock.patch.object(engine.shard.runner, "tapes", None):
            expected = answers(engine, prompts)
        with mock.patch.object(Tape, "replay", autospec=True, side_effect=Tape.replay) as replay:
            assert answers(engine, prompts) == expected
    assert replay.call_count > 10 or not is_taped
    return expected


@pytest.mark.parametrize("family", SUBJECTS)
def test_every_family(family, tiny):
    prompts = prompts_of(family, tiny(family))
    with start(tiny(family)) as engine:
        ours = replayed_answers(engine, prompts, family not in MOSTLY_PYTORCH)
    with start(tiny(family), dtype="float32") as engine:
        exact = answers(engine, prompts)
    # Two answers part for good at a near tie, so they are compared up to there.
    pairs = [
        pair for both in zip(ours, exact, strict=True) for pair in takewhile(is_one_token, zip(*both, strict=True))
    ]
    assert len(pairs) > 0.75 * sum(map(len, exact))
    assert statistics.median(abs(a[1] - b[1]) for a, b in pairs) < 0.01


def is_one_token(pair):
    return pair[0][0] == pair[1][0]


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"pp": 2}])
def test_with_collectives_or_stages(parallel, tiny):
    with start(tiny("llava"), **parallel) as engine:
        replayed_answers(engine, prompts_of("llava", tiny("llava")))


def follow_from_another_host(*arguments):
    shared_memory.AVAILABLE = False
    local._follow(*arguments)


def test_with_gloo(tiny, monkeypatch):
    monkeypatch.setattr(shared_memory, "AVAILABLE", False)
    monkeypatch.setattr(local, "_follow", follow_from_another_host)
    with start(tiny("llava"), tp=2) as engine:
        assert isinstance(engine.shard.model.placement.group, DistributedGroup)
        replayed_answers(engine, prompts_of("llava", tiny("llava")))


def test_with_adapters_that_come_and_go(tiny, tmp_path):
    folder, seen = tiny("llava"), []
    model, seats = SUBJECTS["llava"].reference(folder).model, Seats(str(folder))
    with start(folder) as engine:
        for seed in range(2):
            model = adapt(model, tmp_path / str(seed), seed, 0.1, r=4, target_modules=DECODER + ".*_proj").unload()
            prompts = prompts_of("llava", folder)
            for index, prompt in enumerate(prompts[::2]):
                prompt.adapter = declared(tmp_path / str(seed))
                assert seats.take(Request(index, prompt, Sampling(max_tokens=1)))
            seen.append(replayed_answers(engine, prompts))
    assert seen[0][0] != seen[1][0]
    assert seen[0][1] == seen[1][1]


def test_layers_share_their_memory_and_copies_are_repeated():
    x, addresses = torch.randn(4, 8), set()

    def forward():
        y = x.T.contiguous()
        for _ in range(9):
            y = kernels.gated(kernels.add_rms_norm(y, y, weight, 1e-5)[0].view(4, 8), "silu").view(4, 4).repeat(2, 1)
        return y

    def chain():
        y = forward()
        for _ in range(99):
            y = kernels.add_rms_norm(y, y, weight, 1e-5)[0]
            addresses.add(y.data_ptr())
        return y

    kernels.compile_for_cpu()
    with torch.inference_mode():
        weight = torch.randn(4)
        tape = Tape(chain)
        assert tape.is_worth_keeping
        assert len(addresses) <= 4
        x.normal_()
        assert torch.equal(tape.replay(), chain())
        assert not Tape(lambda: chain() * float(x[0, 0])).is_worth_keeping


def test_if_the_kernels_do_not_compile_the_weights_stay_plain_and_the_replica_says_so(tiny):
    with (
        mock.patch.dict(kernels._on_cpu),
        mock.patch.object(kernels, "compile_for_cpu", side_effect=ImportError("Numba needs another NumPy")),
        local_engine(EngineSettings(model=str(tiny("llava")), cache_tokens=512)) as engine,
    ):
        assert "; float32; PyTorch kernels;" in engine.shard.describe()
        assert engine.shard.fallbacks.sentences() == (
            "Running without the compiled CPU kernels: on rank 0 it raised ImportError: Numba needs another NumPy.",
        )
