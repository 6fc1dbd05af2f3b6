"""Checks Gemma 3n's config, and gives the sizes of its pieces."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.contract.prompt import Piece
from shardline.models.errors import SetupError
from shardline.models.registry import native_config

TOWER = "mobilenetv5_300m_enc"
# One image embedding stands for 3 by 3 cells, each of 16 by 16 pixels, of the tower's widest attention.
CELLS, CELL_PIXELS = 3, 16


def read_config(raw: dict[str, Any]) -> Any:
    config = native_config(raw)
    if (tower := config.vision_config.architecture) != TOWER:
        raise SetupError(f"The vision tower {tower!r} is not supported in this family: {TOWER}.")
    return config


def image_size(config: Any) -> tuple[int, int]:
    """An image's embeddings and its cost."""
    return config.vision_soft_tokens_per_image, config.vision_soft_tokens_per_image * CELLS**2


def audio_piece(config: Any, features: NDArray[np.float32]) -> Piece:
    """Every clip costs as much as the longest, to which a batch pads it."""
    rows = config.audio_soft_tokens_per_image
    return Piece("audio", {"features": features}, rows, rows * config.audio_config.conf_reduction_factor)
