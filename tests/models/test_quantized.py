"""Checkpoints that compressed-tensors wrote, against the weights that it restores from them."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load, save_file

from shardline.models.contract.model import Placement
from shardline.models.errors import SetupError
from shardline.models.loading.loader import load_model
from shardline.models.loading.precision import choose_precision
from shardline.models.loading.quantized import read_scheme
from shardline.models.registry import load_prompter
from tests.families import SUBJECTS
from tests.support.conversations import CASES, build_prompt
from tests.support.parity import assert_answers, start
from tests.support.quantizing import SCHEMES, STATIC, quantize


def assert_answer(folder, expected, **settings):
    prompt = build_prompt(load_prompter(folder), CASES["image"])
    with start(folder, **settings) as engine:
        assert_answers(engine, [(prompt, expected)])


def edit_tensors(folder, change):
    tensors = load((folder / "model.safetensors").read_bytes())
    save_file(change(tensors), folder / "model.safetensors")


def set_scheme(folder, scheme):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


@pytest.mark.parametrize(
    ("family", "scheme"), [*(("llava", scheme) for scheme in SCHEMES), ("fuyu", "fp8-block"), ("qwen3_vl", "fp8-block")]
)
def test_answers_equal_those_of_the_restored_weights(tiny, tmp_path, family, scheme):
    folder = tmp_path / "model"
    expected = quantize(tiny(family), folder, scheme)
    stored = {tensor.dtype for tensor in load((folder / "model.safetensors").read_bytes()).values()}
    assert (torch.int8 if "int8" in scheme else torch.float8_e4m3fn) in stored
    assert read_scheme(folder).is_fp8 == ("fp8" in scheme)
    assert_answer(folder, expected)
    assert_answer(folder, expected, tp=3, encoder_parallel="tensor")


def test_modelopt_and_weights_that_lack_their_scales(tiny, tmp_path):
    """ModelOpt's layout is that of per-tensor compressed-tensors, with scalars for scales."""
    folder = tmp_path / "model"
    expected = quantize(tiny("llava"), folder, "fp8-tensor")
    cache = {"language_model.model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1.0)}
    edit_tensors(folder, lambda all: {k: v.squeeze() if k.endswith("_scale") else v for k, v in all.items()} | cache)
    set_scheme(folder, {"quant_method": "modelopt", "quant_algo": "FP8"})
    assert_answer(folder, expected)

    set_scheme(folder, None)
    sidecar = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(sidecar))
    assert_answer(folder, expected, tp=2)

    edit_tensors(folder, lambda all: {k: torch.ones(3, 3) if k.endswith("_scale") else v for k, v in all.items()})
    with pytest.raises(SetupError, match=r"have shape \(3, 3\), which does not fit"):
        assert_answer(folder, expected)
    edit_tensors(folder, lambda all: {k: v for k, v in all.items() if not k.endswith("_scale")})
    with pytest.raises(SetupError, match="is F8_E4M3, but has no scales"):
        assert_answer(folder, expected)


def compressed(layout="float-quantized", **weights):
    groups = {"group_0": {"weights": STATIC | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        ({"quant_method": "awq"}, "'awq'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt's NVFP4"),
        ({"quant_method": "modelopt"}, "malformed"),
        (compressed("pack-quantized"), "pack-quantized"),
        (compressed(num_bits=4), "4-bit float"),
        (compressed(strategy="group"), "group scales"),
        (compressed(symmetric=False), "asymmetric"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, scheme, words):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    with pytest.raises(SetupError, match=words):
        read_scheme(tmp_path)


@pytest.mark.parametrize("family", SUBJECTS)
def test_fp8_rounds_no_layer_that_media_passes_through(family, tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    on_gpu = choose_precision("auto", torch.device("cuda"), "fp8")
    rounded = mock.Mock(side_effect=AssertionError("media passed through a layer in fp8"))
    precision = replace(on_gpu, dtype=torch.float32, decoder=lambda weight, bias: rounded)
    model = load_model(tiny(family), Placement(), torch.device("cpu"), precision)
    with torch.inference_mode():
        for piece in model.small_pieces():
            assert len(model.encode([piece])) == piece.rows
