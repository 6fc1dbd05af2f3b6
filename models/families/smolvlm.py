"""SmolVLM and SmolVLM2: tiles and a thumbnail through SigLIP, a pixel shuffle, and a Llama decoder."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from shardline.models.blocks.decoder import DecoderModel, require_type
from shardline.models.blocks.pixels import AS_BYTES, blank_piece, normalised, pixel_piece
from shardline.models.blocks.vit import VisionTower
from shardline.models.contract.model import Placement
from shardline.models.contract.prompt import Item, Piece
from shardline.models.contract.prompter import Decoded, Options, Prompter
from shardline.models.parallel.layers import ColumnLinear
from shardline.models.registry import Family, native_config

FENCE = "<fake_token_around_image>"


def read_config(raw: dict[str, Any]) -> Any:
    config = native_config(raw)
    require_type(config.text_config, "decoder", "llama")
    return config


def tile_size(config: Any) -> tuple[int, int]:
    """A tile's embeddings and its patches."""
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    return patches // config.scale_factor**2, patches


class SmolVLMPrompter(Prompter):
    options = frozenset({"tiling"})

    def process(self, media: Decoded, options: Options) -> Item:
        images = self.processor.image_processor
        tiling = options.get("tiling", images.do_image_splitting)
        result = images([[media]], do_image_splitting=tiling, do_pad=False, return_row_col_info=True, **AS_BYTES)
        rows, patches = tile_size(self.config)
        tile = self.marker("image") * rows
        grid = "".join(
            "".join(f"{FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(result["cols"][0][0])) + "\n"
            for row in range(result["rows"][0][0])
        )
        text = (grid and grid + "\n") + f"{FENCE}<global-img>{tile}{FENCE}"
        return Item("image", text, [pixel_piece(pixels, images, rows, patches) for pixels in result["pixel_values"][0]])


class SmolVLM(DecoderModel):
    renames: ClassVar[Mapping[str, str | None]] = {
        r"model\.text_model\.": "",
        r"model\.vision_model\.post_layernorm\.": "tower_norm.",
        r"model\.vision_model\.(embeddings|encoder)\.": "tower.",
        r"model\.connector\.modality_projection\.proj\.": "connector.",
    }

    def __init__(self, config: Any, placement: Placement) -> None:
        super().__init__(config, placement)
        vision, group = config.vision_config, placement.tower_group
        self.config = config
        if self.encodes:
            self.tower = VisionTower(group, vision, vision.num_hidden_layers)
            self.tower_norm = nn.LayerNorm(vision.hidden_size, vision.layer_norm_eps)
            merged = vision.hidden_size * config.scale_factor**2
            self.connector = ColumnLinear(group, merged, self.media_width, gather=True)

    def largest_pieces(self) -> list[Piece]:
        side = self.config.vision_config.image_size
        return [blank_piece((3, side, side), *tile_size(self.config))]

    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        states = self.tower_norm(self.tower(normalised(pieces, self.tower_norm.weight)))
        factor = self.config.scale_factor
        side = int(self.tower.patches**0.5) // factor
        squares = states.view(len(pieces), side, factor, side, factor, -1).transpose(2, 3)
        return self.connector(squares.reshape(len(pieces) * side * side, -1))


FAMILY = Family(SmolVLMPrompter, SmolVLM, read_config)
