"""Turns images and frame pairs into pieces, and gives each token its three positions and its kind of expert."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from shardline.models.blocks.grid_vit import cell_side, fit_cells, grid_positions
from shardline.models.blocks.pixels import pixel_piece
from shardline.models.contract.prompt import Item, Message, Modality, Prompt
from shardline.models.contract.prompter import Decoded, Options, Prompter, Timeline, Video, items_of
from shardline.models.families.ernie.processor import FENCES, Processor


class ErniePrompter(Prompter):
    takes: Mapping[Modality, int | None] = {"image": None, "video": None}
    options = frozenset({"frame_rate", "max_frames", "max_pixels"})

    def load_processor(self, folder: Path) -> Any:
        return Processor(folder)

    def choose_frames(self, timeline: Timeline, options: Options) -> list[int]:
        videos = self.processor.video_processor
        most = min(options.get("max_frames", videos.max_frames), videos.max_frames)
        metadata = VideoMetadata(timeline.frame_count, timeline.frame_rate)
        indices = videos.sample_frames(metadata, max_frames=most, fps=options.get("frame_rate", videos.fps))
        # Rounding sometimes makes the sampler take one step past the end.
        return indices[indices < timeline.frame_count][:most].tolist()

    def process(self, media: Decoded, options: Options) -> Item:
        modality: Modality
        if isinstance(media, Video):
            modality, settings = "video", self.processor.video_processor
            frames = [self._resized(self._stamped(media, at), settings, options) for at in range(len(media.frames))]
            frames += frames[-1:] * (len(frames) % 2)
            stacks = [torch.stack(frames[at : at + 2]) for at in range(0, len(frames), 2)]
        else:
            assert isinstance(media, Image.Image)
            modality, settings = "image", self.processor.image_processor
            stacks = [self._resized(media, settings, options)[None]]
        rows, columns = (length // cell_side(self.config.vision_config) for length in stacks[0].shape[2:])
        patches = len(stacks[0]) * rows * columns * self.config.vision_config.spatial_merge_size**2
        pieces = [pixel_piece(stack, settings, rows * columns, patches, modality) for stack in stacks]
        shape = len(pieces), rows, columns
        return Item(modality, self.marker(modality) * math.prod(shape), pieces, layout=shape)

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        prompt = super().prompt(messages)
        if prompt.spans:
            prompt.positions = grid_positions(prompt, [item.layout for item in items_of(messages)])
            # The tokens that fence an item have the positions of text, but the experts of vision.
            prompt.tags = np.isin(prompt.token_ids, self.tokenizer.convert_tokens_to_ids(FENCES)).astype(np.int64)
            prompt.tags[np.concatenate([span.positions for span in prompt.spans])] = 1
        return prompt

    def _resized(self, frame: Image.Image, settings: Any, options: Options) -> Tensor:
        # Despite their names, these two are areas.
        least, most = settings.size["shortest_edge"], settings.size["longest_edge"]
        side, most = cell_side(self.config.vision_config), min(options.get("max_pixels", most), most)
        rows, columns = fit_cells(frame.height, frame.width, side, least, most)
        pixels = torch.from_numpy(np.array(frame)).permute(2, 0, 1)
        size = SizeDict(height=rows * side, width=columns * side)
        return self.processor.video_processor.resize(pixels, size, resample=settings.resample)

    def _stamped(self, video: Video, at: int) -> Image.Image:
        """A frame with its time painted in the corner, which is how the model learnt to tell it."""
        frame, path = Image.fromarray(video.frames[at]), self.processor.font
        if self.processor.video_processor.draw_on_frames:
            minutes, seconds = divmod(video.indices[at] / video.timeline.frame_rate, 60)
            text = f"time: {minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:05.2f}"
            size = max(1, min(frame.size) // 10)
            font = ImageFont.truetype(path, size) if path else ImageFont.load_default(size)
            ImageDraw.Draw(frame).text((0, 0), text, "black", font, stroke_width=size // 10, stroke_fill="white")
        return frame
