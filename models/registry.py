"""Finds the family of a checkpoint. This is the only place that names one."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError

from shardline.models.contract.model import Model
from shardline.models.contract.prompter import Prompter
from shardline.models.errors import SetupError, one_line
from shardline.models.loading.json_files import read_json

# A config's model_type, and the module in `families` that serves it.
MODULES = {
    "ernie4_5_moe_vl": "ernie",
    "ernie4_5_vl_moe": "ernie",
    "fuyu": "fuyu",
    "gemma3n": "gemma3n",
    "hyperclovax_vlm": "hyperclovax",
    "idefics3": "smolvlm",
    "llava": "llava",
    "mllama": "mllama",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "smolvlm": "smolvlm",
}


def native_config(raw: dict[str, Any]) -> Any:
    return transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(raw)


@dataclass(frozen=True)
class Family:
    prompter: type[Prompter]
    model: type[Model]
    read_config: Callable[[dict[str, Any]], Any] = native_config
    """Turns config.json into a transformers config with a `text_config`."""


def identify(folder: Path) -> tuple[Family, Any]:
    """The family and the config of the checkpoint in a folder."""
    raw = read_json(folder, "config.json")
    model_type = str(raw.get("model_type"))
    if model_type not in MODULES:
        raise SetupError(f"The model type {model_type!r} is not one that Shardline serves: {', '.join(MODULES)}.")
    family: Family = importlib.import_module(f"shardline.models.families.{MODULES[model_type]}").FAMILY
    try:
        return family, family.read_config(raw)
    except (AttributeError, KeyError, TypeError, ValueError, StrictDataclassError) as error:
        raise SetupError(f"The config.json in {folder} is malformed: {one_line(error)}") from None


def load_prompter(folder: Path) -> Prompter:
    family, config = identify(folder)
    try:
        return family.prompter(folder, config)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"The tokenizer or processor in {folder} could not be loaded: {cause}") from None
