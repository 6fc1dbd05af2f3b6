"""SmolVLM and SmolVLM2: tiles and a thumbnail through SigLIP, a pixel shuffle, and a Llama decoder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE
from transformers.video_utils import VideoMetadata

from shardline.models.blocks.decoder import DecoderModel, require_type
from shardline.models.blocks.pixels import AS_BYTES, blank_piece, normalised, pixel_piece
from shardline.models.blocks.vit import VisionTower
from shardline.models.contract.model import Placement
from shardline.models.contract.prompt import Item, Modality, Piece
from shardline.models.contract.prompter import Decoded, Options, Prompter, Timeline, Video
from shardline.models.parallel.layers import ColumnLinear
from shardline.models.registry import Family, native_config

FENCE = "<fake_token_around_image>"
IF_VIDEO = "{% if messages | map(attribute='content') | sum(start=[]) | selectattr('type', 'eq', 'video') | list %}"


def read_config(raw: dict[str, Any]) -> Any:
    config = native_config(raw)
    require_type(config.text_config, "decoder", "llama")
    return config


def tile_size(config: Any) -> tuple[int, int]:
    """A tile's embeddings and its patches."""
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    return patches // config.scale_factor**2, patches


def metadata_of(timeline: Timeline, indices: list[int] | None = None) -> VideoMetadata:
    duration = timeline.frame_count / timeline.frame_rate
    return VideoMetadata(timeline.frame_count, timeline.frame_rate, duration=duration, frames_indices=indices)


class SmolVLMPrompter(Prompter):
    options = frozenset({"frame_rate", "max_frames", "tiling"})

    def __init__(self, folder: Path, config: Any) -> None:
        if config.model_type == "smolvlm":
            self.takes = {"image": None, "video": None}
        super().__init__(folder, config)

    def chat_template(self) -> str | None:
        """SmolVLM2's published template leaves videos out, so transformers has its own for conversations with one."""
        own = super().chat_template()
        if not own or "video" in own or "video" not in self.takes:
            return own
        return IF_VIDEO + DEFAULT_CHAT_TEMPLATE + "{% else %}" + own.removesuffix("\n") + "{% endif %}"

    def placeholder(self, modality: Modality) -> int:
        return super().placeholder("image")

    def choose_frames(self, timeline: Timeline, options: Options) -> list[int]:
        videos = self.processor.video_processor
        most = min(videos.num_frames, options.get("max_frames", videos.num_frames))
        return videos.sample_frames(metadata_of(timeline), most, options.get("frame_rate", videos.fps)).tolist()

    def process(self, media: Decoded, options: Options) -> Item:
        return self._video(media) if isinstance(media, Video) else self._image(media, options)

    def _video(self, video: Video) -> Item:
        videos = self.processor.video_processor
        settings = {"do_sample_frames": False, "do_pad": False, "input_data_format": "channels_last", **AS_BYTES}
        # One at a time, because the processor first enlarges each to 2048 pixels.
        frames = torch.cat([videos([frame[None]], **settings)["pixel_values"] for frame in video.frames], 1)
        inputs = {"pixel_values": frames, "video_metadata": [metadata_of(video.timeline, video.indices)]}
        pieces = [pixel_piece(frame, videos, *tile_size(self.config), "video") for frame in frames[0]]
        return Item("video", self.processor.replace_video_token(inputs, 0), pieces)

    def _image(self, media: Decoded, options: Options) -> Item:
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
