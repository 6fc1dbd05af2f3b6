"""Each Triton kernel equals its plain counterpart in Triton's interpreter."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from unittest import mock

import pytest
import torch

from shardline.models.registry import load_prompter
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.settings import EngineSettings
from tests.support.conversations import CASES, build_prompt

pytest.importorskip("triton")
pytestmark = pytest.mark.kernels


def call(function, *arguments):
    return getattr(import_module("tests.kernels.interpreted"), function)(*arguments)


@pytest.fixture(scope="module")
def interpreted():
    """Triton decides whether to interpret when it is imported, so that needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            pool.submit(os.getpid).result()
        yield lambda *arguments: pool.submit(call, *arguments).result()


@pytest.mark.parametrize("name", ["attention", "rotation", "norm", "gated", "experts", "sampling", "product"])
def test_equals_its_counterpart(interpreted, name):
    interpreted("run_random", name, torch.float32, 0)


@pytest.mark.parametrize("name", ["attention", "experts"])
def test_odd_sizes_in_the_larger_tiles_of_16_bit_floats(interpreted, name):
    interpreted("run_random", name, torch.float16, 1)


@pytest.mark.parametrize("programs", [1, 1024])
def test_decode_with_no_splits_and_with_the_most(interpreted, programs):
    interpreted("run_split", programs)


def test_experts_with_more_choices_than_one_pass_lists(interpreted):
    interpreted("run", "experts", (3, 16, 16, 3, "gelu", [400]), torch.float16)


def test_offsets_past_two_to_the_31(interpreted):
    # The skipped blocks are never touched, so they take no memory.
    skipped = 2**31 // (16 * 2 * 64)
    interpreted("run", "attention", (2, 1, 64, None, False, 1, 40, skipped), torch.float16)
    interpreted("run", "rotation", (2, 1, 64, 64, False, skipped), torch.float16)


def test_a_whole_model(interpreted, tiny):
    settings = EngineSettings(model=str(tiny("llava")), dtype="float32", cache_tokens=512, step_tokens=29)
    prompter = load_prompter(tiny("llava"))
    sampling = Sampling(max_tokens=3, temperature=0.8, top_k=20, top_p=0.9, logprobs=0)
    requests = [Request(i, build_prompt(prompter, CASES[name]), sampling) for i, name in enumerate(["text", "image"])]
    with local_engine(settings) as engine:
        expected = engine.generate(requests)
    for index, outputs in interpreted("answer", settings, requests).items():
        assert [(each.token, each.logprobs.chosen) for each in outputs] == [
            (each.token, pytest.approx(each.logprobs.chosen, abs=1e-4)) for each in expected[index]
        ]


def test_the_cpu_path_does_not_import_triton():
    program = "import sys, shardline.workers.local; assert 'shardline.models.kernels.gpu' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONPATH": ":".join(sys.path)})
