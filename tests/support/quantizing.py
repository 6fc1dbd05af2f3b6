"""8-bit checkpoints, written by compressed-tensors."""

import shutil

import torch
import transformers as hf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams

from tests.families import SUBJECTS
from tests.support.conversations import CASES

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
