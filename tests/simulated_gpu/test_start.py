"""What a rank does on a GPU before it is ready: its formats, its loading, its links and its choice of products."""

import json
import shutil

import pytest
from safetensors.torch import load, save_file

from shardline.models.errors import SetupError
from tests.simulated_gpu.machine import Machine
from tests.support.quantizing import quantize
from tests.support.workload import assert_same_answers

pytestmark = pytest.mark.simulated_gpu

TEXT = "text alone"


def in_float16(source, folder):
    shutil.copytree(source, folder)
    weights, config = folder / "model.safetensors", folder / "config.json"
    save_file({name: tensor.half() for name, tensor in load(weights.read_bytes()).items()}, weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "float16"}))
    return str(folder)


def test_a_t4_is_refused_in_one_sentence(serve):
    with pytest.raises(SetupError, match=r"^The GPU .* is sm_75, and Shardline needs sm_80 .* or --device cpu\.$"):
        serve(Machine(sm=75), "llava")


def test_a_float16_llava_stays_float16_with_the_fast_all_reduce(serve, tiny, tmp_path):
    outcome = serve(Machine(gpus=2), "llava", only=[TEXT], model=in_float16(tiny("llava"), tmp_path / "half"), tp=2)
    assert "; float16; " in outcome.summary
    assert outcome.fallbacks == {}
    assert outcome.in_steps["one-shot all_reduce"] > 0 == outcome.in_steps["all_reduce"]


def test_weights_are_converted_on_the_gpu(serve, tiny, tmp_path):
    # Gemma 3n's activations overflow float16, so it runs in bfloat16 however it was saved.
    outcome = serve(Machine(), "gemma3n", only=[], model=in_float16(tiny("gemma3n"), tmp_path / "half"))
    assert "; bfloat16; " in outcome.summary
    assert outcome.at_start["a blocking copy to the GPU"] > 100
    assert outcome.at_start["values converted on the host"] == 0


@pytest.mark.parametrize(
    ("scheme", "sm", "dtype", "expected"),
    [
        ("fp8-block", 90, "auto", "bfloat16 with fp8 weights"),
        ("fp8-block", 80, "auto", "bfloat16"),
        ("fp8-block", 90, "bfloat16", "bfloat16"),
        ("int8-channel", 90, "auto", "bfloat16"),
    ],
)
def test_an_fp8_checkpoint_stays_8_bit_where_the_gpu_can(scheme, sm, dtype, expected, serve, tiny, tmp_path):
    quantize(tiny("llava"), tmp_path / "model", scheme)
    outcome = serve(Machine(sm=sm), "llava", only=[TEXT], model=str(tmp_path / "model"), dtype=dtype)
    assert f"; {expected}; " in outcome.summary
    assert outcome.fallbacks == {}
    assert outcome.at_start["values converted on the host"] == 0


def test_without_nvlink_or_a_gpu_each_the_slower_collectives_serve(serve, on_cpu):
    for machine, transport in [(Machine(gpus=2, nvlink=False), "NCCL"), (Machine(gpus=1, allows_syncs=True), "gloo")]:
        outcome = serve(machine, "llava", only=[TEXT], dtype="float32", tp=2)
        assert f"collectives over {transport};" in outcome.summary
        assert outcome.fallbacks == {}
        assert_same_answers(outcome.answers[TEXT], on_cpu("llava")[TEXT])


def test_the_timing_of_gemv_chooses_the_product_and_is_kept(serve):
    # Timings are kept by the card's name, and no other test has these cards.
    slower = Machine(gpus=2, sm=86, gemv_milliseconds=(1.5,))
    first = serve(slower, "llava", only=[TEXT], tp=2, cuda_graphs=False)
    assert "gemv for 0 of" in first.summary
    assert first.at_start["timing"] > 0 == first.in_steps["_gemv"]

    again = serve(Machine(gpus=2, sm=86, gemv_milliseconds=(0.5,)), "llava", only=[TEXT], tp=2, cuda_graphs=False)
    assert again.summary == first.summary
    assert again.at_start["timing"] == 0

    faster = serve(Machine(sm=87, gemv_milliseconds=(0.5,)), "llava", only=[TEXT], cuda_graphs=False)
    assert faster.in_steps["_gemv"] > 0
