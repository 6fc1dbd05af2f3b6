"""Llama's decoder, with gated cross-attention layers among its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from shardline.models import kernels
from shardline.models.blocks.decoder import DecoderModel, RMSNorm, heads_of
from shardline.models.blocks.mlp import GatedMLP
from shardline.models.blocks.pixels import blank_piece, normalised
from shardline.models.contract.model import Batch, Placement
from shardline.models.contract.prompt import Piece
from shardline.models.families.mllama.prompter import BEFORE_IMAGES, image_rows
from shardline.models.families.mllama.tower import TileTower
from shardline.models.kernels.layout import Paging, Rotation
from shardline.models.parallel.group import Group
from shardline.models.parallel.layers import ColumnLinear, PackedLinear, RowLinear, VocabEmbedding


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
