"""Reads an adapter in PEFT's format, whole or not at all."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from shardline.models.adapters.files import read_files
from shardline.models.contract.model import Model
from shardline.models.contract.prompt import Adapter, Factors
from shardline.models.errors import SetupError
from shardline.models.loading.shapes import outline
from shardline.models.parallel.layers import Cut, Linear

FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
LARGEST_VALUE = 1000
"""Far above what training gives. Activations that overflow would stay in the KV cache, for other requests to meet."""

# Any other option that is set is refused, so one that PEFT gains later is too.
HONOURED = "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern init_lora_weights"
SHOWN_BY_THE_TENSORS = "target_modules exclude_modules layers_to_transform layers_pattern ensure_weight_tying"
WITHOUT_EFFECT = (
    "auto_mapping base_model_name_or_path revision peft_version task_type inference_mode runtime_config lora_dropout "
    "fan_in_fan_out megatron_core qalora_group_size eva_config"
)
KNOWN_OPTIONS = frozenset(f"{HONOURED} {SHOWN_BY_THE_TENSORS} {WITHOUT_EFFECT}".split())
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The others, such as PiSSA, also change the base model's weights."""


def adaptable(model: Model) -> Iterator[tuple[Linear, list[Cut]]]:
    """The products that an adapter may add to, each with the slices of the checkpoint that it is made of."""
    for path, module in model.named_modules():
        if isinstance(module, Linear) and path.startswith(model.adaptable):
            yield module, module.cuts(path, "weight")


class AdapterReader:
    def __init__(self, folder: Path) -> None:
        """`folder` holds the base model."""
        (self._model,) = outline(folder, 1, 1)
        self._shapes = {cut.name: cut.shape for _, cuts in adaptable(self._model) for cut in cuts}

    def read(self, adapter: Adapter) -> Factors:
        config, weights, digest = read_files(adapter.folder)
        try:
            if digest != adapter.digest:
                raise SetupError("its files have changed since it was declared")
            return self._factors(_options(json.loads(config)), load(weights))
        except SetupError as error:
            raise SetupError(f"The adapter in {adapter.folder} is refused: {error}.") from None
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError, re.error, SafetensorError) as error:
            raise SetupError(f"The adapter in {adapter.folder} is malformed: {error}.") from None

    def _factors(self, options: dict[str, Any], tensors: dict[str, Tensor]) -> Factors:
        modules = set()
        for stored in sorted(tensors):
            if not (match := FACTOR.fullmatch(stored)):
                raise SetupError(f"the tensor {stored} is not a LoRA factor of a linear layer")
            modules.add(match[1])
        factors: Factors = {}
        for module in sorted(modules):
            if (name := self._model.rename(f"{module}.weight")) is None:
                continue  # The model never computes this layer.
            if name not in self._shapes:
                raise SetupError(f"{module} is not one of the decoder's projections, which alone are adapted")
            if name in factors:
                raise SetupError(f"{module} is adapted twice, under two names")
            factors[name] = _pair(module, self._shapes[name], options, tensors)
        if not factors:
            raise SetupError("it adapts no layer")
        return factors


def _options(options: dict[str, Any]) -> dict[str, Any]:
    if options.get("peft_type") != "LORA":
        raise SetupError(f"its peft_type is {options.get('peft_type')!r}, not 'LORA'")
    for key, value in options.items():
        is_unknown = key not in KNOWN_OPTIONS and value and (key, value) != ("bias", "none")
        if is_unknown or (key == "init_lora_weights" and value not in PLAIN_STARTS):
            raise SetupError(f"the option {key}={value!r} is not supported")
    return options


def _pair(module: str, shape: tuple[int, ...], options: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[Any, Any]:
    def option(key: str, patterns: str) -> Any:
        own = (value for each, value in (options.get(patterns) or {}).items() if re.match(rf"(.*\.)?({each})$", module))
        return next(own, options[key])

    def factor(letter: str, wanted: tuple[int, int], scale: float) -> Any:
        name = f"base_model.model.{module}.lora_{letter}.weight"
        if name not in tensors:
            raise SetupError(f"the tensor {name} is missing")
        if (found := tuple(tensors[name].shape)) != wanted or not tensors[name].is_floating_point():
            raise SetupError(f"the tensor {name} is {tensors[name].dtype} {found}, but must be floats of {wanted}")
        values = tensors[name].float() * scale
        if not values.abs().max() <= LARGEST_VALUE:
            raise SetupError(f"the tensor {name}, as scaled, has values that are not numbers within ±{LARGEST_VALUE}")
        return values.numpy()

    (outputs, inputs), rank, alpha = shape, option("r", "rank_pattern"), option("lora_alpha", "alpha_pattern")
    scale = alpha / (rank**0.5 if options.get("use_rslora") else rank)
    return factor("A", (rank, inputs), 1), factor("B", (outputs, rank), scale)
