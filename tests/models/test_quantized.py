"""Checkpoints that compressed-tensors wrote, against the weights that it restores from them."""

import json
import shutil

import pytest
import torch
import transformers as hf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load, save_file

from shardline.models.errors import SetupError
from shardline.models.loading.quantized import Scheme, read_scheme
from shardline.models.registry import load_prompter
from shardline.workers.settings import EngineSettings
from shardline.workers.shard import choose_quantize
from tests.families import SUBJECTS
from tests.support.conversations import CASES, build_prompt
from tests.support.parity import assert_answers, start

STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor"}
SCHEMES = {
    "fp8-tensor": {"weights": STATIC, "input_activations": STATIC},
    "fp8-channel": {"weights": STATIC | {"strategy": "channel"}},
    # These blocks divide neither the weights nor the ranks' slices.
    "fp8-block": {"weights": STATIC | {"strategy": "block", "block_structure": [24, 20]}},
    "int8-channel": {
        "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
        "input_activations": {"num_bits": 8, "type": "int", "strategy": "tensor", "symmetric": False},
    },
}


def calibrate(module):
    arguments, weight = module.quantization_scheme.weights, module.weight.data
    whole = {"tensor": weight.shape, "channel": (1, weight.shape[1])}
    tile = tuple(arguments.block_structure or whole[arguments.strategy])
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], tile, ceil_mode=True)[0]
    module.weight_scale.data.copy_(calculate_qparams(-peaks, peaks, arguments)[0].view_as(module.weight_scale))
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(0.1)


def quantize(source, folder, scheme):
    """Write a quantized copy, and return the answer of the weights that the library restores from it."""
    shutil.copytree(source, folder)
    model = hf.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    groups = {"group_0": {"targets": ["Linear"], **SCHEMES[scheme]}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(
        model, "int-quantized" if "int8" in scheme else "float-quantized"
    )
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    reference = SUBJECTS[source.name].reference(source)
    assert not reference.model.load_state_dict(model.state_dict(), strict=False).missing_keys
    return reference.answer(CASES["image"], 12)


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


@pytest.mark.parametrize(
    ("is_fp8", "capability", "dtype", "expected"),
    [
        (True, (9, 0), "auto", "fp8"),
        (True, (8, 0), "auto", None),
        (True, (9, 0), "bfloat16", None),
        (False, (9, 0), "auto", None),
    ],
)
def test_fp8_stays_8_bit_where_the_gpu_can(monkeypatch, is_fp8, capability, dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_quantize(EngineSettings(model="", dtype=dtype), Scheme(is_fp8), torch.device("cuda")) == expected
