"""Reads either of ERNIE's config formats: transformers' nested one, or Baidu's flat one."""

from typing import Any

from shardline.models.errors import SetupError
from shardline.models.registry import native_config

# What both formats call by the same name.
TEXT_KEYS = (
    "bos_token_id",
    "eos_token_id",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "moe_intermediate_size",
    "moe_k",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "pad_token_id",
    "rms_norm_eps",
    "use_bias",
    "vocab_size",
)
VISION_KEYS = ("depth", "hidden_act", "hidden_size", "num_heads", "patch_size")
MROPE_SECTION = [22, 22, 20]
"""How many rotary frequencies turn with height, width and time, unless a config says otherwise."""


def read_config(raw: dict[str, Any]) -> Any:
    try:
        nested = _nest(raw) if isinstance(raw.get("moe_num_experts"), list) else raw
    except KeyError as error:
        raise SetupError(f"This ERNIE config lacks the key {error}.") from None
    config = native_config(nested | {"model_type": "ernie4_5_vl_moe"})
    if config.vision_config.temporal_merge_size != 2:
        raise SetupError("An ERNIE model that does not merge frames in pairs is not supported.")
    text = config.text_config
    text.attention_bias = text.mlp_bias = bool(text.use_bias)
    return config


def _nest(raw: dict[str, Any]) -> dict[str, Any]:
    vision, tied = raw["vision_config"], {"tie_word_embeddings": raw.get("tie_word_embeddings", True)}
    if len(set(raw["moe_num_experts"])) != 1:
        raise SetupError("An ERNIE model with unequal numbers of text and vision experts is not supported.")
    sparse = _sparse_layers(raw, 0)
    if sparse != _sparse_layers(raw, 1):
        raise SetupError("An ERNIE model whose text and vision experts are in different layers is not supported.")
    section = (raw.get("rope_scaling") or {}).get("mrope_section", MROPE_SECTION)
    text = {
        "moe_num_experts": raw["moe_num_experts"][0],
        "moe_num_shared_experts": raw.get("moe_num_shared_experts") or 0,
        "mlp_layer_types": ["sparse" if is_sparse else "dense" for is_sparse in sparse],
        "rope_parameters": {"rope_type": "default", "rope_theta": float(raw["rope_theta"]), "mrope_section": section},
    }
    tower = {
        "intermediate_size": int(vision["hidden_size"] * vision["mlp_ratio"]),
        "spatial_merge_size": raw["spatial_conv_size"],
        "temporal_merge_size": raw["temporal_conv_size"],
    }
    parts = {"text_config": only(raw, *TEXT_KEYS) | tied | text, "vision_config": only(vision, *VISION_KEYS) | tower}
    return only(raw, "quantization_config") | tied | parts


def _sparse_layers(raw: dict[str, Any], modality: int) -> list[bool]:
    first, last = raw["moe_layer_start_index"][modality], raw["moe_layer_end_index"][modality]
    interval = raw["moe_layer_interval"]
    return [first <= layer <= last and (layer + 1) % interval == 0 for layer in range(raw["num_hidden_layers"])]


def only(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: settings[key] for key in keys if key in settings}
