"""Reads HyperCLOVAX's config, for which transformers has no class, and the sizes that follow from it."""

import math
from types import SimpleNamespace
from typing import Any

import transformers

from shardline.models.blocks.decoder import require_type
from shardline.models.errors import SetupError

Size = tuple[int, int]
"""Width and height."""

PROJECTORS = ("cabstractor", "linear", "mlp", "inverted_mlp")

# What SEED-Vision-Instruct-3B uses stands in for any setting that a checkpoint leaves out.
CONFIG_DEFAULTS: dict[str, Any] = {
    "anyres": True,
    "unpad": True,
    "max_num_grids": 9,
    "use_1x1_grid": True,
    "possible_resolutions": [],
    "use_nth_layer": -2,
    "mm_projector_type": "cabstractor",
    "proj_pos_emb": True,
    "proj_prenorm": False,
    "num_queries_vis_abstractor_image": 81,
    "num_queries_vis_abstractor_video_slow": 81,
    "num_queries_vis_abstractor_video_fast": 9,
    "first_last_frames_slow": False,
    "max_image_cnt": 12,
    "decoder_max_length": 16384,
    "image_token_id": 100271,
    "video_token_id": 100270,
}


def read_config(raw: dict[str, Any]) -> Any:
    if "text_config" not in raw:
        # That revision's template takes one part to a message.
        raise SetupError("This HyperCLOVAX config has no text_config, as in its first revision; use the current one.")
    for part, name, supported in ("text", "decoder", "llama"), ("vision", "vision tower", "siglip_vision_model"):
        require_type(SimpleNamespace(model_type=raw[f"{part}_config"].get("model_type")), name, supported)
    config: Any = transformers.PreTrainedConfig(**CONFIG_DEFAULTS | raw)
    config.text_config = text = transformers.LlamaConfig.from_dict(raw["text_config"])
    config.vision_config = transformers.SiglipVisionConfig.from_dict(raw["vision_config"])
    text.max_position_embeddings = min(text.max_position_embeddings, config.decoder_max_length)
    if config.mm_projector_type not in PROJECTORS:
        raise SetupError(f"The projector {config.mm_projector_type!r} is not supported; {', '.join(PROJECTORS)} are.")
    if not config.anyres:
        raise SetupError("A HyperCLOVAX model without anyres tiling is not supported.")
    return config


def patches_across(config: Any) -> int:
    return config.vision_config.image_size // config.vision_config.patch_size


def side_of(config: Any, kind: str) -> int:
    """The embeddings across a tile of an `image`, `video_slow` or `video_fast`. Only the abstractor pools."""
    if config.mm_projector_type != "cabstractor":
        return patches_across(config)
    return math.isqrt(getattr(config, f"num_queries_vis_abstractor_{kind}"))


def canvases(config: Any) -> list[Size]:
    """The sizes that an image may be fitted to, each a whole number of tiles."""
    if config.possible_resolutions:
        return [(width, height) for height, width in config.possible_resolutions]
    most, tile = config.max_num_grids, config.vision_config.image_size
    grids = [(across, down) for down in range(1, most + 1) for across in range(1, most // down + 1)]
    return [(across * tile, down * tile) for across, down in grids if config.use_1x1_grid or across * down > 1]
