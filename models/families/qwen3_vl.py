"""Qwen3-VL, dense or with experts. The tower's middle layers also feed the decoder's first layers (DeepStack)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import BaseVideoProcessor
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from shardline.models import kernels
from shardline.models.blocks.convolution import StridedConvolution
from shardline.models.blocks.decoder import Attention, DecoderModel, PreNormLayer, RMSNorm, heads_of
from shardline.models.blocks.experts import Mixture, StackedExperts, route
from shardline.models.blocks.grid_vit import (
    Grid,
    GridLayer,
    GridRotary,
    cell_side,
    cut_patches,
    fit_cells,
    grid_positions,
    pixel_runs,
)
from shardline.models.blocks.mlp import MLP, GatedMLP
from shardline.models.blocks.pixels import blank_piece, pixel_piece
from shardline.models.blocks.rotary import Rotary, rotary_frequencies
from shardline.models.contract.model import Batch, Placement
from shardline.models.contract.prompt import Item, Message, Modality, Piece, Prompt
from shardline.models.contract.prompter import Decoded, Options, Prompter, Timeline, Video, items_of
from shardline.models.errors import SetupError
from shardline.models.kernels.layout import Paging, Rotation
from shardline.models.parallel.group import Group
from shardline.models.parallel.layers import Cut, Sharded
from shardline.models.parallel.split import Heads
from shardline.models.registry import Family

TOWER_EPS = 1e-6
MOST_CELLS = 16384
"""The published limit on an image's embeddings. Memory is sized for it, so it binds any checkpoint's settings."""


def most_cells(config: Any) -> int:
    return min(MOST_CELLS, config.text_config.max_position_embeddings)


class Qwen3VLPrompter(Prompter):
    takes: Mapping[Modality, int | None] = {"image": None, "video": None}
    options = frozenset({"frame_rate", "max_frames", "max_pixels"})

    def chat_template(self) -> str | None:
        """The template fences a video as a whole, but the model expects a fence around each frame pair instead."""
        template, video = super().chat_template(), self.marker("video")
        return template and template.replace(self._fenced(video), video)

    def choose_frames(self, timeline: Timeline, options: Options) -> list[int]:
        videos, metadata = self.processor.video_processor, VideoMetadata(timeline.frame_count, timeline.frame_rate)
        count = len(videos.sample_frames(metadata, fps=options.get("frame_rate")))
        return videos.sample_frames(metadata, num_frames=min(count, options.get("max_frames", count))).tolist()

    def process(self, media: Decoded, options: Options) -> Item:
        if isinstance(media, Video):
            return self._video(media, options)
        assert isinstance(media, Image)
        grid = self._fit(media.height, media.width, 1, self.processor.image_processor.size, options)
        piece = self._piece("image", np.array(media)[None], *grid)
        return Item("image", self.marker("image") * piece.rows, [piece], layout=(1, *grid))

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        prompt = super().prompt(messages)
        # Time is told in words, so each frame pair is placed as an image is.
        if grids := [item.layout for item in items_of(messages) for _ in item.pieces]:
            prompt.positions = grid_positions(prompt, grids)
        return prompt

    def _video(self, video: Video, options: Options) -> Item:
        count, height, width, _ = video.frames.shape
        depth, side = self.config.vision_config.temporal_patch_size, cell_side(self.config.vision_config)
        # The last frame repeats to fill its pair.
        pairs = np.arange(count + -count % depth).clip(max=count - 1).reshape(-1, depth)
        settings = self.processor.video_processor
        least, most = settings.size["shortest_edge"], settings.size["longest_edge"]
        if getattr(settings, "cap_pixels_per_frame", False):
            most = count * max(min(settings.max_video_tokens * side**2, most // count), int(1.05 * least))
        growth = max(1, side / min(height, width))
        areas = {"shortest_edge": least, "longest_edge": most}
        grid = self._fit(int(height * growth), int(width * growth), pairs.size, areas, options)
        pieces = [self._piece("video", video.frames[pair], *grid) for pair in pairs]
        times = (np.array(video.indices) / video.timeline.frame_rate)[pairs[:, [0, -1]]].mean(1)
        cells = self._fenced(self.marker("video") * pieces[0].rows)
        return Item("video", "".join(f"<{time:.1f} seconds>{cells}" for time in times), pieces, layout=(1, *grid))

    def _fit(self, height: int, width: int, frames: int, areas: Any, options: Options) -> tuple[int, int]:
        """Despite their names, the checkpoint's two limits are areas, and a video's frames share them."""
        side = cell_side(self.config.vision_config)
        each = min(options.get("max_pixels", areas["longest_edge"]), most_cells(self.config) * side**2)
        return fit_cells(height, width, side, areas["shortest_edge"], min(areas["longest_edge"], frames * each), frames)

    def _piece(self, modality: Modality, frames: Any, rows: int, columns: int) -> Piece:
        settings, side = getattr(self.processor, f"{modality}_processor"), cell_side(self.config.vision_config)
        pixels, size = torch.from_numpy(frames).permute(0, 3, 1, 2), SizeDict(height=rows * side, width=columns * side)
        # The family's own `resize` would choose the size again, and refuse a sliver.
        pixels = BaseVideoProcessor.resize(self.processor.video_processor, pixels, size, resample=settings.resample)
        patches = rows * columns * self.config.vision_config.spatial_merge_size**2
        return pixel_piece(pixels, settings, rows * columns, patches, modality)

    def _fenced(self, text: str) -> str:
        return f"{self.processor.vision_start_token}{text}{self.processor.vision_end_token}"


class Merger(MLP):
    """Makes one embedding of a cell's patches, which it normalises each alone or all together."""

    def __init__(self, group: Group, vision: Any, norms_cells: bool) -> None:
        width = vision.hidden_size * vision.spatial_merge_size**2
        super().__init__(group, width, width, "gelu", vision.out_hidden_size)
        self.norm = nn.LayerNorm(width if norms_cells else vision.hidden_size, TOWER_EPS)
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.norm(x.view(-1, *self.norm.normalized_shape)).view(-1, self.width))


class Tower(nn.Module):
    def __init__(self, group: Group, vision: Any) -> None:
        super().__init__()
        self.patch, self.merge, self.depth = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
        self.patch_embed = StridedConvolution(3, vision.hidden_size, (self.depth, self.patch, self.patch), bias=True)
        self.pos_embed = nn.Parameter(torch.empty(vision.num_position_embeddings, vision.hidden_size))
        self.rotary = GridRotary(vision)
        sizes = vision.hidden_size, vision.intermediate_size, vision.num_heads
        self.blocks = nn.ModuleList(GridLayer(group, *sizes, vision.hidden_act, TOWER_EPS) for _ in range(vision.depth))
        self.merger = Merger(group, vision, norms_cells=False)
        self.taps = list(vision.deepstack_visual_indexes)
        self.deepstack_merger_list = nn.ModuleList(Merger(group, vision, norms_cells=True) for _ in self.taps)

    def forward(self, pieces: Sequence[Piece]) -> Tensor:
        """Each row is an embedding, followed by what is added to it after each of the decoder's first layers."""
        embedded, grids = zip(*map(self._embed, pixel_runs(pieces, self.pos_embed)), strict=True)
        x, rotation, tapped = torch.cat(embedded), self.rotary(grids), []
        for index, block in enumerate(self.blocks):
            x = block(x, rotation, grids)
            if index in self.taps:
                tapped.append(self.deepstack_merger_list[self.taps.index(index)](x))
        return torch.cat([self.merger(x), *tapped], 1)

    def _embed(self, pixels: Tensor) -> tuple[Tensor, Grid]:
        """`pixels` is [pieces, frames, 3, height, width]. An image stands for both frames of a pair."""
        tubes = pixels.expand(-1, self.depth, -1, -1, -1).transpose(1, 2).flatten(1, 2)
        patches, grid = cut_patches(tubes, self.patch, self.merge)
        square = self.pos_embed.T.unflatten(1, (int(len(self.pos_embed) ** 0.5), -1))[None].float()
        stretched = F.interpolate(square, (grid.rows, grid.columns), mode="bilinear", align_corners=True)
        places = cut_patches(stretched.to(pixels.dtype), 1, self.merge)[0]
        return (self.patch_embed(patches).unflatten(0, (grid.frames, -1)) + places).flatten(0, 1), grid


class HeadNorm(Sharded):
    """The query norm and the key norm as one, with a row of gains for each head."""

    def __init__(self, heads: Heads, eps: float) -> None:
        super().__init__()
        self.norms = ["q_norm"] * len(heads.query) + ["k_norm"] * len(heads.kv)
        self.gains = nn.Parameter(torch.empty(len(self.norms), heads.dim))
        self.eps = eps

    def cuts(self, path: str, parameter: str) -> list[Cut]:
        return [Cut(f"{path.rpartition('.')[0]}.{norm}.weight", (self.gains.shape[1],)) for norm in self.norms]

    def forward(self, qkv: Tensor) -> Tensor:
        """Overwrites the queries and keys."""
        heads = qkv[:, : len(self.norms)]
        torch.mul(F.rms_norm(heads, heads.shape[-1:], eps=self.eps), self.gains, out=heads)
        return qkv


class NormedAttention(Attention):
    def __init__(self, group: Group, text: Any) -> None:
        heads = heads_of(group, text)
        super().__init__(group, text.hidden_size, heads, text.attention_bias)
        self.head_norm = HeadNorm(heads, text.rms_norm_eps)

    def forward(self, x: Tensor, rotation: Rotation, cache: Tensor, paging: Paging) -> Tensor:
        queries = kernels.rotate_and_store(self.head_norm(self.qkv_proj(x)), rotation, cache, paging.slots)
        return self.o_proj(kernels.paged_attention(queries, cache, paging, self.scale))


class RoutedExperts(Mixture):
    def __init__(self, group: Group, text: Any) -> None:
        super().__init__(group)
        width, count = text.hidden_size, text.num_experts
        self.experts = StackedExperts(group, range(count), width, text.moe_intermediate_size, text.hidden_act)
        self.gate = nn.Linear(width, count, bias=False)
        self.k = text.num_experts_per_tok

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(x, [(self.experts, route(self.gate(x), self.k))])


class Layer(PreNormLayer):
    def __init__(self, group: Group, text: Any, index: int) -> None:
        width, eps = text.hidden_size, text.rms_norm_eps
        has_experts = getattr(text, "num_experts", 0) and index not in text.mlp_only_layers
        mlp: nn.Module
        if has_experts and (index + 1) % text.decoder_sparse_step == 0:
            mlp = RoutedExperts(group, text)
        else:
            mlp = GatedMLP(group, width, text.intermediate_size, text.hidden_act)
        super().__init__(RMSNorm(width, eps), NormedAttention(group, text), RMSNorm(width, eps), mlp)
        self.media_columns = slice((index + 1) * width, (index + 2) * width)

    def forward(
        self, x: Tensor, residual: Tensor | None, rotation: Rotation, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        x, residual = super().forward(x, residual, rotation, cache, batch)
        media, index = batch.media, batch.media_index
        if media is not None and index is not None and self.media_columns.stop <= media.shape[1]:
            x.index_add_(0, index, media[:, self.media_columns])
        return x, residual


class Qwen3VL(DecoderModel):
    renames: ClassVar[Mapping[str, str | None]] = {
        r"model\.visual\.patch_embed\.proj\.": "tower.patch_embed.",
        r"model\.visual\.pos_embed\.weight": "tower.pos_embed",
        r"model\.visual\.(.*)linear_fc": r"tower.\1fc",
        r"model\.visual\.": "tower.",
        r"model\.language_model\.": "",
    }
    position_axes = 3

    def __init__(self, config: Any, placement: Placement) -> None:
        super().__init__(config, placement)
        taps = len(config.vision_config.deepstack_visual_indexes)
        if not placement.is_first and (start := placement.layers(config.text_config.num_hidden_layers).start) < taps:
            raise SetupError(
                f"Qwen3-VL adds DeepStack features to its first {taps} layers, "
                f"but a pipeline of {placement.stages} stages leaves only {start} in the stage with the tower."
            )
        self.media_width *= 1 + taps
        if self.encodes:
            self.tower = Tower(placement.tower_group, config.vision_config)

    def build_rotary(self, text: Any, heads: Heads) -> Rotary:
        """Time, row and column take the frequencies in turn, and time takes those that are left."""
        _, rows, columns = text.rope_parameters.get("mrope_section", (24, 20, 20))
        frequencies = rotary_frequencies(text.rope_parameters, heads.dim)
        axes = torch.zeros_like(frequencies, dtype=torch.long)
        axes[1 : 3 * rows : 3], axes[2 : 3 * columns : 3] = 1, 2
        return Rotary(frequencies, axes=axes)

    def build_layer(self, group: Group, text: Any, index: int) -> nn.Module:
        return Layer(group, text, index)

    def largest_pieces(self) -> list[Piece]:
        return [self._blank(most_cells(self.config))]

    def small_pieces(self) -> list[Piece]:
        return [self._blank(cells=4)]

    def _blank(self, cells: int) -> Piece:
        """Make a piece of video. An image takes the same tower with fewer pixels, so it needs no rehearsal."""
        vision = self.config.vision_config
        side, patches = cell_side(vision), cells * vision.spatial_merge_size**2
        return blank_piece((vision.temporal_patch_size, 3, side, cells * side), cells, patches, "video")

    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        return self.tower(pieces)

    def embed(self, batch: Batch) -> Tensor:
        return super().embed(batch if batch.media is None else replace(batch, media=batch.media[:, : self.carry_width]))


FAMILY = Family(Qwen3VLPrompter, Qwen3VL)
