"""The Llama-style decoder. A family swaps in its own layers, norm or rotary embedding where it differs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardline.models import kernels
from shardline.models.blocks.mlp import GatedMLP
from shardline.models.blocks.rotary import Rotary, rotary_frequencies
from shardline.models.contract.model import Batch, CacheSpec, Model, Placement
from shardline.models.errors import SetupError
from shardline.models.kernels.layout import Paging, Rotation
from shardline.models.parallel.group import Group
from shardline.models.parallel.layers import ColumnLinear, QKVLinear, RowLinear, VocabEmbedding
from shardline.models.parallel.split import Heads, own_heads


class RMSNorm(nn.Module):
    """Adds the residual first, so that the two fuse. Returns the norm and the new residual."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return kernels.add_rms_norm(x, residual, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, group: Group, width: int, heads: Heads, bias: bool = False) -> None:
        super().__init__()
        self.qkv_proj = QKVLinear(width, heads, bias)
        self.o_proj = RowLinear(group, heads.query.times(heads.dim), width, bias)
        self.scale = heads.dim**-0.5

    def forward(self, x: Tensor, rotation: Rotation, cache: Tensor, paging: Paging) -> Tensor:
        queries = kernels.rotate_and_store(self.qkv_proj(x), rotation, cache, paging.slots)
        return self.o_proj(kernels.paged_attention(queries, cache, paging, self.scale))


class PreNormLayer(nn.Module):
    """Takes and returns a sublayer's output and the residual that it is yet to be added to."""

    def __init__(self, first_norm: nn.Module, attention: nn.Module, second_norm: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = first_norm
        self.self_attn = attention
        self.post_attention_layernorm = second_norm
        self.mlp = mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, rotation: Rotation, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(x, rotation, cache, batch.paging), residual)
        return self.mlp(x), residual


class DecoderLayer(PreNormLayer):
    def __init__(self, group: Group, config: Any) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        attention = Attention(group, width, heads_of(group, config), getattr(config, "attention_bias", False))
        mlp = GatedMLP(group, width, config.intermediate_size, config.hidden_act, getattr(config, "mlp_bias", False))
        super().__init__(RMSNorm(width, eps), attention, RMSNorm(width, eps), mlp)


class DecoderModel(Model):
    """A decoder whose media embeddings replace placeholder tokens. A family adds its towers."""

    def __init__(self, config: Any, placement: Placement) -> None:
        super().__init__(config, placement)
        text, group = config.text_config, placement.group
        heads = heads_of(group, text)
        held = placement.layers(text.num_hidden_layers)
        self.cache_spec = CacheSpec(len(held), len(heads.kv), heads.dim)
        self.media_width = self.carry_width = text.hidden_size
        self.rotary = self.build_rotary(text, heads)
        if placement.is_first:
            self.embed_tokens = self.build_embedding(group, text)
        self.layers = nn.ModuleDict({str(index): self.build_layer(group, text, index) for index in held})
        if placement.is_last:
            self.norm = self.build_norm(text)
            self.lm_head = ColumnLinear(group, text.hidden_size, text.vocab_size, gather=True)
        if any(getattr(part, "tie_word_embeddings", False) for part in (config, text)):
            self.tied["lm_head.weight"] = "embed_tokens.weight"

    def build_rotary(self, text: Any, heads: Heads) -> Rotary:
        return Rotary(rotary_frequencies(text.rope_parameters, heads.dim))

    def build_embedding(self, group: Group, text: Any) -> nn.Module:
        return VocabEmbedding(group, text.vocab_size, text.hidden_size)

    def build_layer(self, group: Group, text: Any, index: int) -> nn.Module:
        return DecoderLayer(group, text)

    def build_norm(self, text: Any) -> Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]:
        return RMSNorm(text.hidden_size, text.rms_norm_eps)

    def embed(self, batch: Batch) -> Tensor:
        x: Tensor = self.embed_tokens(batch.token_ids)
        if batch.media is not None and batch.media_index is not None:
            x.index_copy_(0, batch.media_index, batch.media)
        return x

    def forward(self, batch: Batch, carried: Tensor | None) -> Tensor:
        x = self.embed(batch) if carried is None else carried
        rotation, residual = self.rotary(batch.positions), None
        for layer, cache in zip(self.layers.values(), batch.caches, strict=True):
            x, residual = layer(x, residual, rotation, cache, batch)
        if self.placement.is_last:
            return self.norm(x, residual)[0]
        return x if residual is None else x + residual

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)


def heads_of(group: Group, config: Any) -> Heads:
    heads = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return own_heads(group, heads, getattr(config, "num_key_value_heads", heads), dim)


def require_type(config: Any, part: str, *supported: str) -> None:
    """Refuse a variant that has the same tensors as a supported one but may compute differently."""
    if config.model_type not in supported:
        raise SetupError(f"The {part} {config.model_type!r} is not supported in this family: {', '.join(supported)}.")
