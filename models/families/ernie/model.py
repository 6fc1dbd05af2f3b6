"""ERNIE's decoder. A token tagged 1 is routed among the vision experts, and any other among the text experts."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from shardline.models.blocks.decoder import DecoderLayer, DecoderModel
from shardline.models.blocks.experts import Experts, Mixture, route
from shardline.models.blocks.grid_vit import cell_side
from shardline.models.blocks.mlp import GatedMLP
from shardline.models.blocks.pixels import blank_piece
from shardline.models.blocks.rotary import Rotary, rotary_frequencies
from shardline.models.contract.model import Batch, Placement
from shardline.models.contract.prompt import Modality, Piece
from shardline.models.errors import SetupError
from shardline.models.families.ernie.config import MROPE_SECTION
from shardline.models.families.ernie.tower import Resampler, Tower
from shardline.models.kernels.layout import Rotation
from shardline.models.parallel.group import Group
from shardline.models.parallel.split import Heads


class TextAndVisionExperts(Mixture):
    def __init__(self, group: Group, text: Any) -> None:
        width, count, activation = text.hidden_size, text.moe_num_experts, text.hidden_act
        text_inner, vision_inner = text.moe_intermediate_size
        shared = text_inner * text.moe_num_shared_experts
        super().__init__(group, GatedMLP(group, width, shared, activation, text.mlp_bias) if shared else None)
        self.text_experts = Experts(group, range(count), width, text_inner, activation)
        self.vision_experts = Experts(group, range(count, 2 * count), width, vision_inner, activation)
        self.text_router = nn.Parameter(torch.empty(width, count, dtype=torch.float32))
        self.vision_router = nn.Parameter(torch.empty(width, count, dtype=torch.float32))
        self.choice_bias = nn.Parameter(torch.empty(2, count, dtype=torch.float32))
        self.k, self.least_sum = text.moe_k, text.moe_norm_min

    def forward(self, x: Tensor, tags: Tensor | None) -> Tensor:
        precise = x.float()
        logits = precise @ self.text_router
        if tags is None:
            return self.mix(x, [(self.text_experts, route(logits, self.k, self.choice_bias[0], self.least_sum))])
        vision = tags.bool().unsqueeze(1)
        logits = torch.where(vision, precise @ self.vision_router, logits)
        routing = route(logits, self.k, self.choice_bias[tags], self.least_sum)
        return self.mix(
            x, [(self.text_experts, routing.without(vision)), (self.vision_experts, routing.without(~vision))]
        )


class SparseLayer(DecoderLayer):
    def __init__(self, group: Group, text: Any) -> None:
        super().__init__(group, text)
        self.register_module("mlp", TextAndVisionExperts(group, text))

    def forward(
        self, x: Tensor, residual: Tensor | None, rotation: Rotation, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(x, rotation, cache, batch.paging), residual)
        return self.mlp(x, batch.tags), residual


class Ernie(DecoderModel):
    renames: ClassVar[Mapping[str, str | None]] = {
        r"(model\.)?vision_(model|tower)\.patch_embed\.proj\.": "tower.patch_embed.",
        r"(model\.)?vision_(model|tower)\.": "tower.",
        r"model\.resampler_model\.": "tower_resampler.",
        r"model\.(layers\.\d+\.mlp\.)gate\.weight_1": r"\1vision_router",
        r"model\.(layers\.\d+\.mlp\.)gate\.weight": r"\1text_router",
        r"model\.(layers\.\d+\.mlp\.)moe_statics\.e_score_correction_bias": r"\1choice_bias",
        r"model\.(language_model\.)?": "",
    }
    position_axes = 3

    def __init__(self, config: Any, placement: Placement) -> None:
        super().__init__(config, placement)
        if self.encodes:
            self.tower = Tower(placement.tower_group, config.vision_config)
            self.tower_resampler = Resampler(placement.tower_group, config.vision_config, config.text_config)

    def build_rotary(self, text: Any, heads: Heads) -> Rotary:
        rows, columns, times = section = text.rope_parameters.get("mrope_section", MROPE_SECTION)
        if rows != columns or 2 * sum(section) != heads.dim:
            raise SetupError(f"The mrope_section {section} does not fit attention heads of {heads.dim} channels.")
        axes = torch.tensor([1, 2] * rows + [0] * times, device="cpu")
        return Rotary(rotary_frequencies(text.rope_parameters, heads.dim), interleaved=True, axes=axes)

    def build_layer(self, group: Group, text: Any, index: int) -> nn.Module:
        return (SparseLayer if text.mlp_layer_types[index] == "sparse" else DecoderLayer)(group, text)

    def largest_pieces(self) -> list[Piece]:
        """At the published limits of 6177 embeddings an image, and 1196 a frame pair."""
        return [self._blank("image", 1, 71, 87), self._blank("video", 2, 26, 46)]

    def small_pieces(self) -> list[Piece]:
        return [self._blank("image", 1, 2, 2), self._blank("video", 2, 2, 2)]

    def _blank(self, modality: Modality, frames: int, rows: int, columns: int) -> Piece:
        side, cells = cell_side(self.config.vision_config), rows * columns
        patches = frames * cells * self.config.vision_config.spatial_merge_size**2
        return blank_piece((frames, 3, rows * side, columns * side), cells, patches, modality)

    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        return self.tower_resampler(self.tower(pieces), pieces)
