"""Mllama (Llama 3.2 Vision): an image is one token, and layers between Llama's read its tiles by cross-attention."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from shardline.models import kernels
from shardline.models.blocks.decoder import DecoderModel, RMSNorm, heads_of
from shardline.models.blocks.mlp import GatedMLP
from shardline.models.blocks.pixels import AS_BYTES, blank_piece, normalised, pixel_piece
from shardline.models.contract.model import Batch, Placement
from shardline.models.contract.prompt import Item, Message, Modality, Piece, Prompt
from shardline.models.contract.prompter import Decoded, Options, Prompter, items_of, with_spans
from shardline.models.families.mllama_tower import TileTower, tile_rows
from shardline.models.kernels.layout import Paging, Rotation
from shardline.models.parallel.group import Group
from shardline.models.parallel.layers import ColumnLinear, PackedLinear, RowLinear, VocabEmbedding
from shardline.models.registry import Family

BEFORE_IMAGES = 1
"""The tag of the tokens that precede a prompt's first image."""

# The published template takes a system message for a string, and would print a list of parts as Python does.
SYSTEM_AS_STRING = (
    "{% if messages[0].role == 'system' %}"
    "{% set text = messages[0].content | map(attribute='text') | join %}"
    "{% set messages = [{'role': 'system', 'content': text}] + messages[1:] %}"
    "{% endif %}"
)


def image_rows(config: Any) -> int:
    tiles: int = config.vision_config.max_num_tiles
    return tiles * tile_rows(config.vision_config)


class MllamaPrompter(Prompter):
    # One step encodes all of a request's images, so their number bounds the memory that it needs.
    takes: Mapping[Modality, int | None] = {"image": 8}
    options = frozenset({"tiling"})

    def chat_template(self) -> str | None:
        template = super().chat_template()
        return template and SYSTEM_AS_STRING + template

    def process(self, media: Decoded, options: Options) -> Item:
        """The tiles attend to each other, so the image is one piece. The layout is the rows of its real tiles."""
        images, rows = self.processor.image_processor, image_rows(self.config)
        most_tiles = images.max_image_tiles if options.get("tiling", True) else 1
        result = images([[media]], max_image_tiles=most_tiles, **AS_BYTES)
        tiles = result["pixel_values"][0, 0, : result["num_tiles"][0][0]]
        piece = pixel_piece(tiles, images, rows, cost=rows)
        piece.arrays["arrangement"] = result["aspect_ratio_ids"][0].numpy()
        return Item("image", self.marker("image"), [piece], len(tiles) * tile_rows(self.config.vision_config))

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        """A token sees the real tiles of the latest run of adjacent images, or if it precedes them all, every tile.
        The memory has the real tiles first and the blank ones last, which makes each of those one range."""
        items, token_ids = items_of(messages), self.tokenize(messages)
        if not items:
            return Prompt(token_ids)
        real = np.array([item.layout for item in items])
        is_blank = (np.arange(image_rows(self.config)) >= real[:, None]).ravel()
        memory_rows = is_blank.argsort(kind="stable").argsort()

        places = np.flatnonzero(np.equal(token_ids, self.placeholder("image")))
        ends = real.cumsum()
        opens_run = np.diff(places, prepend=-2) > 1
        run_starts = np.maximum.accumulate(np.where(opens_run, ends - real, 0))
        images_so_far = places.searchsorted(np.arange(len(token_ids)), "right")
        ranges = np.array([[0, *run_starts], [len(memory_rows), *ends]])[:, images_so_far]
        tags = np.where(images_so_far, 0, BEFORE_IMAGES)
        prompt = Prompt(token_ids, tags=tags, cross_length=len(memory_rows), cross_ranges=ranges)
        return with_spans(prompt, items, memory_rows)


class CrossAttention(nn.Module):
    def __init__(self, group: Group, config: Any) -> None:
        super().__init__()
        heads, width = heads_of(group, config), config.hidden_size
        queries, kv = heads.query.times(heads.dim), heads.kv.times(heads.dim)
        self.dim = heads.dim
        self.q_proj = PackedLinear(width, [("q_proj", queries)])
        self.kv_proj = PackedLinear(width, [("k_proj", kv), ("v_proj", kv)])
        self.kv_proj.reads_media = True
        self.q_norm = nn.RMSNorm(heads.dim, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(heads.dim, config.rms_norm_eps)
        self.o_proj = RowLinear(group, queries, width)

    def forward(self, x: Tensor, media: Tensor | None, cache: Tensor, paging: Paging) -> Tensor:
        if media is not None:
            keys, values = self.kv_proj(media).view(len(media), 2, -1, self.dim).unbind(1)
            kernels.store(torch.cat([self.k_norm(keys), values], 1), cache, paging.slots)
        queries = self.q_norm(self.q_proj(x).view(len(x), -1, self.dim))
        return self.o_proj(kernels.paged_attention(queries, cache, paging, self.dim**-0.5))


class CrossLayer(nn.Module):
    """Adds nothing to the tokens of a request that has no image."""

    def __init__(self, group: Group, config: Any) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.cross_attn = CrossAttention(group, config)
        self.cross_attn_attn_gate = nn.Parameter(torch.empty(1))
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMLP(group, config.hidden_size, config.intermediate_size, config.hidden_act)
        self.cross_attn_mlp_gate = nn.Parameter(torch.empty(1))

    def forward(
        self, x: Tensor, residual: Tensor | None, rotation: Rotation, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        if batch.cross is None:
            return x, residual
        x, residual = self.input_layernorm(x, residual)
        x = self.cross_attn(x, batch.media, cache, batch.cross) * self.cross_attn_attn_gate.tanh()
        x, residual = self.post_attention_layernorm(x, residual)
        follows_an_image = batch.cross.end > 0
        if batch.tags is not None:
            follows_an_image &= batch.tags != BEFORE_IMAGES
        return self.mlp(x) * (follows_an_image.unsqueeze(1) * self.cross_attn_mlp_gate.tanh()), residual


class Mllama(DecoderModel):
    renames: ClassVar[Mapping[str, str | None]] = {
        r"(model\.)?language_model\.(model\.)?": "",
        r".*vision_model\.(\w+)\.layers(\.\d+\.self_attn\.)o_proj": r"tower.\1\2out_proj",
        r".*vision_model\.(\w+)(\.layers)?": r"tower.\1",
        r"(model\.)?multi_modal_projector\.": "projector.",
    }
    cross_attends = True

    def __init__(self, config: Any, placement: Placement) -> None:
        super().__init__(config, placement)
        self.config = config
        crosses = [isinstance(layer, CrossLayer) for layer in self.layers.values()]
        # No block serves both kinds of attention, so the nth layer of each kind can use the same cache.
        self.cache_indices = [crosses[:index].count(cross) for index, cross in enumerate(crosses)]
        self.cache_spec = replace(self.cache_spec, layers=max(self.cache_indices) + 1)
        self.encodes = any(crosses)
        if self.encodes:
            vision, group = config.vision_config, placement.tower_group
            self.tower = TileTower(group, vision)
            self.projector = ColumnLinear(group, vision.vision_output_dim, self.media_width, bias=True, gather=True)

    def build_embedding(self, group: Group, text: Any) -> nn.Module:
        """The image token and seven spare ones have embeddings, but no logits."""
        return VocabEmbedding(group, text.vocab_size + 8, text.hidden_size)

    def build_layer(self, group: Group, text: Any, index: int) -> nn.Module:
        if index in text.cross_attention_layers:
            return CrossLayer(group, text)
        return super().build_layer(group, text, index)

    def largest_pieces(self) -> list[Piece]:
        vision, rows = self.config.vision_config, image_rows(self.config)
        piece = blank_piece((vision.max_num_tiles, 3, vision.image_size, vision.image_size), rows, rows)
        piece.arrays["arrangement"] = np.array([vision.max_aspect_ratio_id])
        return [piece]

    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        """One image at a time, since its thousands of tokens fill a device."""
        like = self.tower.class_embedding
        states = (self.tower(normalised([piece], like)[0], piece.arrays["arrangement"].item()) for piece in pieces)
        return torch.cat([self.projector(each) for each in states])

    def forward(self, batch: Batch, carried: Tensor | None) -> Tensor:
        return super().forward(replace(batch, caches=[batch.caches[index] for index in self.cache_indices]), carried)


FAMILY = Family(MllamaPrompter, Mllama)
