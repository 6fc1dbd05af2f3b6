"""Mllama's tower: one transformer over all the tiles of an image, then a second with gated layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardline.models.blocks.mlp import MLP
from shardline.models.blocks.vit import PatchEmbedding, VisionAttention
from shardline.models.parallel.group import Group


def tile_rows(config: Any) -> int:
    """A tile's patches and its class token."""
    patches: int = (config.image_size // config.patch_size) ** 2
    return patches + 1


class TileLayer(nn.Module):
    def __init__(self, group: Group, config: Any, gated: bool) -> None:
        super().__init__()
        width = config.hidden_size
        self.input_layernorm = nn.LayerNorm(width, config.norm_eps)
        self.self_attn = VisionAttention(group, width, config.attention_heads, bias=False)
        self.post_attention_layernorm = nn.LayerNorm(width, config.norm_eps)
        self.mlp = MLP(group, width, config.intermediate_size, config.hidden_act)
        self.gate_attn = nn.Parameter(torch.empty(1)) if gated else None
        self.gate_ffn = nn.Parameter(torch.empty(1)) if gated else None

    def forward(self, x: Tensor, real: int) -> Tensor:
        """The first `real` tokens see every token, and the padding after them sees only them. Two calls say so
        without a mask, which would be large and would rule out the fastest attention kernels."""
        queries, keys, values = self.self_attn.qkv_proj(self.input_layernorm(x)).transpose(1, 2).chunk(3, 1)
        attended = [
            F.scaled_dot_product_attention(queries[:, :, :real], keys, values),
            F.scaled_dot_product_attention(queries[:, :, real:], keys[:, :, :real], values[:, :, :real]),
        ]
        x = _add(x, self.self_attn.out_proj(torch.cat(attended, 2).transpose(1, 2).flatten(2)), self.gate_attn)
        return _add(x, self.mlp(self.post_attention_layernorm(x)), self.gate_ffn)


def _add(x: Tensor, update: Tensor, gate: Tensor | None) -> Tensor:
    return update.add_(x) if gate is None else x.addcmul(update, gate.tanh())


class TileEmbedding(nn.Module):
    """What an arrangement of tiles adds to each of them, as [tiles, 1, width]."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.width = config.hidden_size
        self.embedding = nn.Embedding(config.max_aspect_ratio_id + 1, config.max_num_tiles * self.width)
        self.gate = nn.Parameter(torch.empty(1))

    def forward(self, arrangement: int) -> Tensor:
        return self.embedding.weight[arrangement].view(-1, 1, self.width) * self.gate.tanh()


class PositionEmbedding(nn.Module):
    """A blend of a patch's place in its tile and its place in the arrangement, as [tiles, rows, width]."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.empty(tile_rows(config), config.hidden_size))
        self.tile_embedding = nn.Embedding(
            config.max_aspect_ratio_id + 1, config.max_num_tiles * self.embedding.numel()
        )
        self.gate = nn.Parameter(torch.empty(1))

    def forward(self, arrangement: int) -> Tensor:
        in_arrangement = self.tile_embedding.weight[arrangement].view(-1, *self.embedding.shape)
        return torch.lerp(self.embedding, in_arrangement, self.gate.tanh())


class TileTower(nn.Module):
    def __init__(self, group: Group, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.tiles, self.rows = config.max_num_tiles, tile_rows(config)
        self.taps = config.intermediate_layers_indices
        self.patch_embedding = PatchEmbedding(config.patch_size, width, bias=False)
        self.class_embedding = nn.Parameter(torch.empty(width))
        self.pre_tile_positional_embedding = TileEmbedding(config)
        self.gated_positional_embedding = PositionEmbedding(config)
        self.layernorm_pre = nn.LayerNorm(width)
        self.transformer = nn.ModuleList(TileLayer(group, config, False) for _ in range(config.num_hidden_layers))
        self.layernorm_post = nn.LayerNorm(width)
        self.post_tile_positional_embedding = TileEmbedding(config)
        self.global_transformer = nn.ModuleList(TileLayer(group, config, True) for _ in range(config.num_global_layers))

    def forward(self, pixels: Tensor, arrangement: int) -> Tensor:
        """The rows of one image's tiles, then those of the blank tiles that make up the number."""
        real, kept = len(pixels) * self.rows, self.tiles * self.rows
        x = F.pad(self.patch_embedding(pixels), (0, 0, 0, 0, 0, self.tiles - len(pixels)))
        x = x + self.pre_tile_positional_embedding(arrangement)
        x = torch.cat([self.class_embedding.expand(self.tiles, 1, -1), x], 1)
        x = self.layernorm_pre(x + self.gated_positional_embedding(arrangement))
        # Training filled each tile up to a multiple of eight with zeros, which real tokens attend to. They go last.
        fill = -self.rows % 8
        x = F.pad(x.view(1, kept, -1), (0, 0, 0, self.tiles * fill))

        # The weights were trained on these layers' inputs, although transformers 5 takes their outputs.
        tapped = {0: x}
        for depth, layer in enumerate(self.transformer, 1):
            x = layer(x, real)
            if depth in self.taps:
                tapped[depth] = x

        by_tile = self.post_tile_positional_embedding(arrangement)
        by_token = torch.cat([by_tile.expand(-1, count, -1).flatten(0, 1) for count in (self.rows, fill)])
        x = self.layernorm_post(x) + by_token
        for layer in self.global_transformer:
            x = layer(x, real)
        interleaved = torch.stack([tapped[depth][0, :kept] for depth in self.taps], -1).flatten(1)
        return torch.cat([x[0, :kept], interleaved], -1)
