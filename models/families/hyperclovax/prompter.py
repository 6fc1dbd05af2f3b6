"""Cuts images and videos into pieces.

A piece is a thumbnail, a frame or a row of tiles, since the prompt reads across a whole row before it moves down. Each
tile becomes a square of `side` by `side` embeddings, and `picks` lists those of a piece that the prompt keeps.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image

from shardline.models.blocks.pixels import pixel_piece
from shardline.models.contract.prompt import Indices, Item, Modality, Piece
from shardline.models.contract.prompter import Decoded, Options, Prompter, Sound, Timeline, Video
from shardline.models.families.hyperclovax.config import Size, canvases, patches_across, side_of
from shardline.models.loading.json_files import read_json

FRAME_RATE = 2.5
FRAMES_PER_GROUP = 9
NEWLINE = -1
"""The pick that stands for the learnt embedding at the end of a line."""

# Those of SEED-Vision-Instruct-3B.
PROCESSOR_DEFAULTS = {
    "resample": Image.Resampling.BILINEAR,
    "pad_to_square": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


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
        settings = read_json(folder, "preprocessor_config.json")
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
