"""LLaVA 1.5: a CLIP tower, a two-layer projector and a Llama decoder."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from PIL.Image import Image
from torch import Tensor

from shardline.models.blocks.decoder import DecoderModel, require_type
from shardline.models.blocks.mlp import MLP
from shardline.models.blocks.pixels import AS_BYTES, blank_piece, normalised, pixel_piece
from shardline.models.blocks.vit import VisionTower, depth_of
from shardline.models.contract.model import Placement
from shardline.models.contract.prompt import Item, Piece
from shardline.models.contract.prompter import Decoded, Options, Prompter
from shardline.models.errors import SetupError
from shardline.models.registry import Family, native_config

LONGEST_ASPECT = 32


def read_config(raw: dict[str, Any]) -> Any:
    config = native_config(raw)
    require_type(config.text_config, "decoder", "llama")
    require_type(config.vision_config, "vision tower", "clip_vision_model")
    if not isinstance(config.vision_feature_layer, int):
        raise SetupError("A LLaVA model that joins several vision feature layers is not supported.")
    return config


def image_rows(config: Any) -> int:
    patches: int = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    return patches + (config.vision_feature_select_strategy == "full")


def middle_of(image: Image) -> Image:
    """CLIP enlarges the short side before it crops a square, which for a sliver would take gigabytes."""
    spare = [max(0, side - LONGEST_ASPECT * min(image.size)) // 2 for side in image.size]
    return image.crop((spare[0], spare[1], image.width - spare[0], image.height - spare[1])) if any(spare) else image


class LlavaPrompter(Prompter):
    def process(self, media: Decoded, options: Options) -> Item:
        images, rows = self.processor.image_processor, image_rows(self.config)
        assert isinstance(media, Image)
        pixels = images(middle_of(media), **AS_BYTES)["pixel_values"][0]
        return Item("image", self.marker("image") * rows, [pixel_piece(pixels, images, rows, cost=rows)])


class Llava(DecoderModel):
    renames: ClassVar[Mapping[str, str | None]] = {
        r".*(post_layernorm|position_ids)": None,
        r"(model\.)?language_model\.(model\.)?": "",
        r"(model\.)?vision_tower\.(vision_model\.)?(embeddings\.|encoder\.)?": "tower.",
        r"(model\.)?multi_modal_projector\.linear_": "projector.fc",
    }
    fits_float16 = True

    def __init__(self, config: Any, placement: Placement) -> None:
        super().__init__(config, placement)
        vision, group, width = config.vision_config, placement.tower_group, self.media_width
        self.rows, self.side = image_rows(config), vision.image_size
        depth = depth_of(vision, config.vision_feature_layer)
        self.unread = tuple(f"tower.layers.{index}." for index in range(depth, vision.num_hidden_layers))
        if self.encodes:
            self.tower = VisionTower(group, vision, depth, clip=True)
            self.projector = MLP(
                group, vision.hidden_size, width, config.projector_hidden_act, width, config.multimodal_projector_bias
            )

    def largest_pieces(self) -> list[Piece]:
        return [blank_piece((3, self.side, self.side), self.rows, self.rows)]

    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        states = self.tower(normalised(pieces, self.tower.position_embedding.weight))
        return self.projector(states[:, -self.rows :]).flatten(0, 1)


FAMILY = Family(LlavaPrompter, Llava, read_config)
