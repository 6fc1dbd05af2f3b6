"""The vision transformer of CLIP and SigLIP."""

from typing import Any

import torch
from torch import Tensor, nn

from shardline.models import kernels
from shardline.models.blocks.convolution import StridedConvolution
from shardline.models.blocks.mlp import MLP
from shardline.models.parallel.group import Group
from shardline.models.parallel.layers import QKVLinear, RowLinear
from shardline.models.parallel.split import own_heads


class VisionAttention(nn.Module):
    def __init__(self, group: Group, width: int, heads: int, bias: bool = True) -> None:
        super().__init__()
        held = own_heads(group, heads, heads, width // heads)
        self.qkv_proj = QKVLinear(width, held, bias)
        self.out_proj = RowLinear(group, held.query.times(held.dim), width, bias)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [images, patches, width]."""
        return self.out_proj(kernels.full_attention(self.qkv_proj(x), self.qkv_proj.is_exact))


class VisionLayer(nn.Module):
    def __init__(self, group: Group, width: int, inner: int, heads: int, activation: str, eps: float) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(width, eps)
        self.self_attn = VisionAttention(group, width, heads)
        self.layer_norm2 = nn.LayerNorm(width, eps)
        self.mlp = MLP(group, width, inner, activation)

    def forward(self, x: Tensor) -> Tensor:
        x = self.self_attn(self.layer_norm1(x)).add_(x)
        return self.mlp(self.layer_norm2(x)).add_(x)


class PatchEmbedding(StridedConvolution):
    def __init__(self, patch: int, width: int, bias: bool) -> None:
        super().__init__(3, width, (patch, patch), bias)
        self.patch = patch

    def forward(self, pixels: Tensor) -> Tensor:
        patches = pixels.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        return self.product(patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2))


class VisionTower(nn.Module):
    """Its first `depth` layers, with no final norm. CLIP has a class token and a norm before the layers."""

    def __init__(self, group: Group, config: Any, depth: int, clip: bool = False) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.layer_norm_eps
        self.patches: int = (config.image_size // config.patch_size) ** 2
        self.patch_embedding = PatchEmbedding(config.patch_size, width, bias=not clip)
        self.position_embedding = nn.Embedding(self.patches + clip, width)
        self.class_embedding = nn.Parameter(torch.empty(width)) if clip else None
        self.pre_layrnorm = nn.LayerNorm(width, eps) if clip else nn.Identity()
        self.layers = nn.ModuleList(
            VisionLayer(group, width, config.intermediate_size, config.num_attention_heads, config.hidden_act, eps)
            for _ in range(depth)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.patch_embedding(pixels)
        if self.class_embedding is not None:
            x = torch.cat([self.class_embedding.expand(len(x), 1, -1), x], 1)
        x = self.pre_layrnorm(x + self.position_embedding.weight)
        for layer in self.layers:
            x = layer(x)
        return x


def depth_of(config: Any, feature_layer: int) -> int:
    """How many layers give `hidden_states[feature_layer]`, where state 0 is the embedding."""
    return range(config.num_hidden_layers + 1)[feature_layer]
