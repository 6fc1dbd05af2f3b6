"""Checkpoints with 8-bit weights: which schemes are read, and how a slice is restored with its scales."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardline.models.errors import SetupError
from shardline.models.loading.json_files import read_json
from shardline.models.parallel.layers import Cut

EIGHT_BIT = ("F8_E4M3", "I8")
"""By safetensors' names."""
# These say how to round activations and the KV cache. The weights mean the same without them.
ACTIVATION_SCALES = tuple(
    f".{of}_{part}" for of in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")
)
FORMATS = ("float-quantized", "int-quantized", "naive-quantized")
STRATEGIES = ("tensor", "channel", "block")
MODELOPT_CONFIG = "hf_quant_config.json"
SUPPORTED = "Shardline reads FP8 and int8 in the compressed-tensors layout, and ModelOpt's FP8"


@dataclass(frozen=True)
class Scheme:
    is_fp8: bool
    block: tuple[int, int] | None = None

    def tile(self, name: str, weight: tuple[int, ...], scale: tuple[int, ...]) -> tuple[int, int]:
        """The rows and columns of a weight that share a scale, from the shapes of both."""
        if len(weight) == 2:
            rows, columns = weight
            tiles = {(): (rows, columns), (1,): (rows, columns), (rows, 1): (1, columns)}
            if self.block:
                tiles[-(-rows // self.block[0]), -(-columns // self.block[1])] = self.block
            if scale in tiles:
                return tiles[scale]
        raise SetupError(f"The scales of {name} have shape {scale}, which does not fit its shape {weight}.")


def restore(values: Tensor, scales: Tensor, tile: tuple[int, int], cut: Cut) -> Tensor:
    """`values` is the cut's slice, which may begin and end inside a tile. `scales` are those of the whole weight."""
    scales = torch.atleast_2d(scales).float()
    for dim in (1, 0):
        if scales.shape[dim] > 1:
            start = cut.held.start if cut.held and dim == cut.dim else 0
            places = torch.arange(start, start + values.shape[dim], device=values.device)
            scales = scales.index_select(dim, places // tile[dim])
    return values.float().mul_(scales)


def read_scheme(folder: Path) -> Scheme | None:
    """None if the checkpoint is not quantized. A scheme that cannot be read is refused."""
    try:
        config = read_json(folder, "config.json")
        found = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        if not found and (folder / MODELOPT_CONFIG).exists():
            found = read_json(folder, MODELOPT_CONFIG)
        if not found:
            return None
        method = found.get("quant_method") or found.get("producer", {}).get("name")
        if method == "compressed-tensors":
            return _compressed_tensors(found)
        if method != "modelopt":
            raise _refusal(repr(method))
        if (algorithm := found.get("quantization", found)["quant_algo"]) != "FP8":
            raise _refusal(f"ModelOpt's {algorithm}")
        return Scheme(is_fp8=True)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"The quantization config in {folder} is malformed: {error!r}.") from None


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    if config.get("transform_config"):
        raise _refusal("compressed-tensors' transforms (transform_config)")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refusal(f"compressed-tensors' {sparsity} format")
    types, blocks = set(), set()
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        if (layout := group.get("format") or config["format"]) not in FORMATS:
            raise _refusal(f"compressed-tensors' {layout} format")
        if weights["num_bits"] != 8 or weights["type"] not in ("float", "int"):
            raise _refusal(f"{weights['num_bits']}-bit {weights['type']} weights")
        if weights["strategy"] not in STRATEGIES:
            raise _refusal(f"{weights['strategy']} scales")
        if not weights.get("symmetric", True):
            raise _refusal("asymmetric weights")
        types.add(weights["type"])
        if weights["strategy"] == "block":
            rows, columns = weights["block_structure"]
            blocks.add((rows, columns))
    if len(blocks) > 1:
        raise _refusal("blocks of several sizes")
    return Scheme(types == {"float"}, next(iter(blocks), None))


def _refusal(what: str) -> SetupError:
    return SetupError(f"Checkpoints quantized with {what} are not supported; {SUPPORTED}.")
