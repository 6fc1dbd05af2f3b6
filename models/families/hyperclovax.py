"""HyperCLOVAX-SEED-Vision v1: tiles or frames through SigLIP and a projector, and a Llama decoder.

A piece is a thumbnail, a frame or a row of tiles, since the prompt reads across a whole row before it moves down. Each
tile becomes a square of `side` by `side` embeddings, and `picks` lists those of a piece that the prompt keeps.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from shardline.models.blocks.decoder import DecoderModel, require_type
from shardline.models.blocks.mlp import MLP
from shardline.models.blocks.pixels import blank_piece, normalised, pixel_piece, upload
from shardline.models.blocks.vit import VisionTower, depth_of
from shardline.models.contract.model import Placement
from shardline.models.contract.prompt import Indices, Item, Modality, Piece
from shardline.models.contract.prompter import Decoded, Options, Prompter, Sound, Timeline, Video
from shardline.models.errors import SetupError
from shardline.models.families.hyperclovax_abstractor import Abstractor
from shardline.models.parallel.layers import ColumnLinear
from shardline.models.registry import Family

Size = tuple[int, int]
"""Width and height."""

PROJECTORS = ("cabstractor", "linear", "mlp", "inverted_mlp")
FRAME_RATE = 2.5
FRAMES_PER_GROUP = 9
NEWLINE = -1
"""The pick that stands for the learnt embedding at the end of a line."""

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
PROCESSOR_DEFAULTS = {
    "resample": Image.Resampling.BILINEAR,
    "pad_to_square": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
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


def best_canvas(size: Size, choices: Sequence[Size]) -> Size:
    """The one that keeps most of the image's pixels, with no credit for enlarging them, and then the smallest."""

    def merit(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / size[0], canvas[1] / size[1])
        return min(int(size[0] * scale) * int(size[1] * scale), math.prod(size)), -math.prod(canvas)

    return max(choices, key=merit)


def reading_order(size: Size, grid: Size, side: int, unpad: bool) -> list[Indices]:
    """The picks of each row of tiles. Unpadding crops the grid to the image's shape, and ends each line."""
    strip = np.arange(grid[0] * side * side).reshape(grid[0], side, side).transpose(1, 0, 2).reshape(side, -1)
    if not unpad:
        return [strip.ravel()] * grid[1]
    columns, rows = grid[0] * side, grid[1] * side
    top = max(0, (rows - size[1] * columns // size[0]) // 2)
    left = max(0, (columns - size[0] * rows // size[1]) // 2)
    lines = np.column_stack([strip[:, left : columns - left], np.full(side, NEWLINE)])
    return [lines[max(0, top - start) : max(0, rows - top - start)].ravel() for start in range(0, rows, side)]


def with_picks(piece: Piece, side: int, picks: Indices) -> Piece:
    piece.arrays |= {"side": np.array(side), "picks": picks}
    return piece


class HyperCLOVAXPrompter(Prompter):
    takes: Mapping[Modality, int | None] = {"image": None, "video": None}
    options = frozenset({"frame_rate", "max_frames", "max_pixels", "tiling"})

    def load_processor(self, folder: Path) -> Any:
        """The checkpoint's own processor is remote code, so only its settings are read."""
        try:
            settings = json.loads((folder / "preprocessor_config.json").read_bytes())
        except (OSError, ValueError) as error:
            raise SetupError(f"{folder} has no readable preprocessor_config.json: {error}.") from None
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        return SimpleNamespace(**PROCESSOR_DEFAULTS | settings | {"tokenizer": tokenizer, "chat_template": None})

    def marker(self, modality: Modality) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(getattr(self.config, f"{modality}_token_id")))

    def choose_frames(self, timeline: Timeline, options: Options) -> list[int]:
        most = FRAMES_PER_GROUP * self.config.max_image_cnt
        wanted = int(timeline.frame_count * options.get("frame_rate", FRAME_RATE) / timeline.frame_rate)
        count = max(1, min(wanted, timeline.frame_count, most, options.get("max_frames", most)))
        return [index * timeline.frame_count // count for index in range(count)]

    def process(self, media: Decoded, options: Options) -> Item:
        assert not isinstance(media, Sound)
        modality: Modality = "video" if isinstance(media, Video) else "image"
        pieces = self._video(media) if isinstance(media, Video) else self._image(media, options)
        return Item(modality, self.marker(modality) * sum(piece.rows for piece in pieces), pieces)

    def _image(self, image: Image.Image, options: Options) -> list[Piece]:
        tile, side = self.config.vision_config.image_size, side_of(self.config, "image")
        shape = image.size if self.processor.pad_to_square else (1, 1)
        thumbnail = self._letterbox(image, [length / max(shape) * tile for length in shape], (tile, tile))
        choices = canvases(self.config)
        allowed = options.get("max_pixels", math.inf) if options.get("tiling", True) else 0
        allowed = max(allowed, min(map(math.prod, choices)))
        width, height = best_canvas(image.size, [choice for choice in choices if math.prod(choice) <= allowed])
        scale = min(width / image.width, height / image.height)
        canvas = self._letterbox(image, [length * scale for length in image.size], (width, height))
        order = reading_order(image.size, (width // tile, height // tile), side, self.config.unpad)
        strips = zip(np.split(canvas, len(order)), order, strict=True)
        return [
            self._piece(thumbnail, side),
            *(self._piece(strip, side, picks) for strip, picks in strips if len(picks)),
        ]

    def _video(self, video: Video) -> list[Piece]:
        """Each frame is stretched to one tile. A few slow ones get more embeddings than the fast ones between."""
        count, tile = len(video.frames), self.config.vision_config.image_size
        slow = (0, count - 1) if self.config.first_last_frames_slow else range(0, count, FRAMES_PER_GROUP)
        frames = (Image.fromarray(frame).resize((tile, tile), Image.Resampling.BICUBIC) for frame in video.frames)
        return [
            self._piece(np.asarray(frame), side_of(self.config, "video_slow" if index in slow else "video_fast"))
            for index, frame in enumerate(frames)
        ]

    def _letterbox(self, image: Image.Image, scaled: Sequence[float], size: Size) -> NDArray[np.uint8]:
        """The image, resized to `scaled`, in the middle of a canvas of the mean colour."""
        width, height = (min(math.ceil(length), most) for length, most in zip(scaled, size, strict=True))
        canvas = Image.new("RGB", size, tuple(int(mean * 255) for mean in self.processor.image_mean))
        corner = (size[0] - width) // 2, (size[1] - height) // 2
        canvas.paste(image.resize((width, height), self.processor.resample), corner)
        return np.asarray(canvas)

    def _piece(self, strip: NDArray[np.uint8], side: int, picks: Indices | None = None) -> Piece:
        """`strip` is tiles side by side, as [height, width, RGB]."""
        tiles = np.stack(np.split(strip.transpose(2, 0, 1), strip.shape[1] // len(strip), 2))
        picks = np.arange(side * side) if picks is None else picks
        cost = len(tiles) * patches_across(self.config) ** 2
        return with_picks(pixel_piece(torch.from_numpy(tiles), self.processor, len(picks), cost), side, picks)


class HyperCLOVAX(DecoderModel):
    renames: ClassVar[Mapping[str, str | None]] = {
        r"language_model\.(model\.)?": "",
        r"(vision_model\.)+(head|post_layernorm)\.": None,
        r"(vision_model\.)+(embeddings|encoder)\.": "tower.",
        r"mm_projector\.net\.0\.": "tower_projector.before.",
        r"mm_projector\.net\.2\.": "tower_projector.after.",
        r"mm_projector\.readout\.0\.": "tower_projector.readout.fc1.",
        r"mm_projector\.readout\.2\.": "tower_projector.readout.fc2.",
        r"mm_projector\.": "tower_projector.",
    }

    def __init__(self, config: Any, placement: Placement) -> None:
        super().__init__(config, placement)
        self.config = config
        vision = config.vision_config
        depth = depth_of(vision, config.use_nth_layer)
        self.unread = tuple(f"tower.layers.{index}." for index in range(depth, vision.num_hidden_layers))
        if self.encodes:
            self.tower = VisionTower(placement.tower_group, vision, depth)
            self.tower_projector = self.build_projector(config.mm_projector_type)
            self.image_newline = nn.Parameter(torch.empty(self.media_width))

    def build_projector(self, kind: str) -> nn.Module:
        group, width = self.placement.tower_group, self.config.vision_config.hidden_size
        if kind == "cabstractor":
            return Abstractor(group, self.config, self.tower.patches)
        if kind == "linear":
            return ColumnLinear(group, width, self.media_width, bias=True, gather=True)
        return MLP(group, width, 2 * width if kind == "inverted_mlp" else width, "gelu", self.media_width)

    def rename(self, name: str) -> str | None:
        renamed = super().rename(name)
        return None if renamed and renamed.startswith(self.unread) else renamed

    def largest_pieces(self) -> list[Piece]:
        tile = self.config.vision_config.image_size
        side = max(side_of(self.config, kind) for kind in ("image", "video_slow", "video_fast"))
        tiles = max(width for width, _ in canvases(self.config)) // tile
        rows = side * (tiles * side + 1)
        blank = blank_piece((tiles, 3, tile, tile), rows, tiles * patches_across(self.config) ** 2)
        return [with_picks(blank, side, np.full(rows, NEWLINE))]

    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        tiles = [normalised([piece], self.image_newline)[0] for piece in pieces]
        states = self.tower(torch.cat(tiles)).split([len(each) for each in tiles])
        squares: dict[int, Tensor] = {}
        for side in sorted({int(piece.arrays["side"]) for piece in pieces}):
            alike = {index: states[index] for index, piece in enumerate(pieces) if piece.arrays["side"] == side}
            projected = self.project(torch.cat([*alike.values()]), side)
            squares |= zip(alike, projected.split([len(each) for each in alike.values()]), strict=True)
        tables = (torch.cat([squares[index].flatten(0, 1), self.image_newline[None]]) for index in range(len(pieces)))
        picks = (upload(piece.arrays["picks"].copy(), self.image_newline.device) for piece in pieces)
        return torch.cat([table[kept] for table, kept in zip(tables, picks, strict=True)])

    def project(self, states: Tensor, side: int) -> Tensor:
        projector = self.tower_projector
        return projector(states, side) if isinstance(projector, Abstractor) else projector(states)


FAMILY = Family(HyperCLOVAXPrompter, HyperCLOVAX, read_config)
