"""Each Triton kernel equals its plain counterpart in the interpreter, and compiles for real GPUs."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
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

SHARED_MEMORY_BYTES = 99 * 1024  # The least that a supported card gives a program.


def call(module, function, *arguments):
    return getattr(import_module(f"tests.kernels.{module}"), function)(*arguments)


@contextmanager
def process_for(module, interpret):
    """Triton decides whether to interpret when it is imported, so each mode needs a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET=interpret):
            pool.submit(os.getpid).result()
        yield lambda *arguments: pool.submit(call, module, *arguments).result()


@pytest.fixture(scope="module")
def interpreted():
    with process_for("interpreted", "1") as run:
        yield run


@pytest.fixture(scope="module")
def compiled():
    with process_for("compiled", "0") as run:
        yield run


# The interpreter cannot multiply bfloat16 matrices, so float16 stands for both.
@pytest.mark.parametrize(("dtype", "seed"), [(torch.float32, 0), (torch.float16, 1)], ids=["float32", "float16"])
@pytest.mark.parametrize("name", ["attention", "rotation", "norm", "gated", "experts", "sampling", "product"])
def test_equals_its_counterpart(interpreted, name, dtype, seed):
    interpreted("run_random", name, dtype, seed)


@pytest.mark.parametrize("programs", [1, 1024])
def test_decode_with_no_splits_and_with_the_most(interpreted, programs):
    interpreted("run_split", programs)


def test_experts_with_more_choices_than_one_pass_lists(interpreted):
    interpreted("run", "experts", (3, 16, 16, 3, "gelu", [400]), torch.float16)


@pytest.mark.parametrize("arguments", [(2080, 48, True), (64, 16, False)])
def test_fp8_products(interpreted, arguments):
    interpreted("run", "fp8_product", arguments, torch.bfloat16)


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


@pytest.mark.parametrize("architecture", [80, 90])
def test_compiles_in_bfloat16(compiled, architecture):
    calls = [
        ("attention", (8, 2, 128)),
        ("attention", (4, 1, 256, 512)),
        ("rotation", (8, 2, 128, 128, False)),
        ("norm", (4096,)),
        ("gated", (11008, "silu")),
        ("experts", (4, 256, 128, 2, "silu")),
        ("sampling", (32064, 2)),
        ("product", (4096, 64, True)),
        *[("fp8_product", (4096, 64, False))] * (architecture >= 89),
    ]
    kernels = compiled("compile_calls", architecture, torch.bfloat16, calls)
    assert len({name for name, _, _ in kernels}) == 10 + (architecture >= 89)
    for name, shared, ptx in kernels:
        assert shared <= SHARED_MEMORY_BYTES, name
        if name in ("_attend", "_multiply"):
            assert "mma" in ptx, f"{name} does not use tensor cores"
            assert "cp.async" in ptx, f"{name} does not overlap its loads with its arithmetic"
        if name == "_sample":
            assert "lg2.approx" not in ptx, "the noise needs an exact logarithm near 1"


@pytest.mark.parametrize("architecture", [80, 90])
def test_float32_is_not_tf32(compiled, architecture):
    calls = [("attention", (4, 2, 16)), ("experts", (4, 64, 32, 2, "gelu", [1]))]
    kernels = compiled("compile_calls", architecture, torch.float32, calls)
    assert {"_attend", "_multiply"} <= {name for name, _, _ in kernels}
    assert not [name for name, _, ptx in kernels if "mma." in ptx]


def test_the_cpu_path_does_not_import_triton():
    program = "import sys, shardline.workers.local; assert 'shardline.models.kernels.gpu' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONPATH": ":".join(sys.path)})
