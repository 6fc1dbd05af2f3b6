"""Fuyu: no tower. One linear layer turns an image's patches into embeddings for a Persimmon decoder."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as vision

from shardline.models import kernels
from shardline.models.blocks.decoder import DecoderModel, PreNormLayer, heads_of, require_type
from shardline.models.blocks.mlp import MLP
from shardline.models.blocks.pixels import blank_piece, normalised, pixel_piece
from shardline.models.contract.model import Placement
from shardline.models.contract.prompt import Item, Message, Modality, Piece, Prompt
from shardline.models.contract.prompter import Decoded, Options, Prompter, items_of, with_spans
from shardline.models.kernels.layout import Paging, Rotation
from shardline.models.parallel.group import Group
from shardline.models.parallel.layers import ColumnLinear, PackedLinear, RowLinear
from shardline.models.registry import Family, native_config

PATCH, ROW_END, TEXT_START, ANSWER_START = "|SPEAKER|", "|NEWLINE|", "<s>", "<0x04>"
CONTROL = r"\|(/?SPEAKER|NEWLINE|BEGINDOCUMENT|(TEXT|IMAGE)(START|END))\||</?s>|<0x[0-9A-F]{2}>"
"""The vocabulary's control tokens that the tokenizer does not call special."""

# Fuyu knows no roles. Its own examples are an instruction and a newline.
LINES = (
    r"{% for message in messages %}"
    r"{{ (message.content | map(attribute='text') | join).removesuffix('\n') ~ '\n' }}"
    r"{% endfor %}"
)

DECODER_KEY = re.compile(
    r"(vocab|hidden|intermediate)_size|num_(hidden_layers|attention_heads)|max_position_embeddings|hidden_act"
    r"|layer_norm_eps|qk_layernorm|partial_rotary_factor|rope_.*|[be]os_token_id"
)


def read_config(raw: dict[str, Any]) -> Any:
    """The published config keeps the decoder's settings at the top, where transformers overlooks some of them."""
    raw = {key: value for key, value in raw.items() if value is not None}
    flat = {key: value for key, value in raw.items() if DECODER_KEY.fullmatch(key)}
    text = {"model_type": "persimmon", "rope_theta": 25000.0} | flat | raw.get("text_config", {})
    config = native_config(raw | {"text_config": text})
    require_type(config.text_config, "decoder", "persimmon")
    return config


class FuyuPrompter(Prompter):
    takes: Mapping[Modality, int | None] = {"image": 1}
    options = frozenset({"max_pixels"})

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        controls = "|".join([CONTROL, *map(re.escape, self.tokenizer.all_special_tokens)])
        self._control_start = re.compile(f"(?={controls}).")

    def chat_template(self) -> str:
        return super().chat_template() or LINES

    def process(self, media: Decoded, options: Options) -> Item:
        """A piece is a row of patches."""
        assert isinstance(media, Image)
        images, side = self.processor.image_processor, self.config.patch_size
        scale = min(1, images.size["height"] / media.height, images.size["width"] / media.width)
        scale = min(scale, math.sqrt(options.get("max_pixels", math.inf) / (media.height * media.width)))
        height, width = max(1, int(media.height * scale)), max(1, int(media.width * scale))
        pixels = vision.resize(vision.pil_to_tensor(media), [height, width], int(images.resample))
        pixels = vision.pad(pixels, [0, 0, -width % side, -height % side], images.padding_value, images.padding_mode)
        rows = pixels.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4).contiguous()
        return Item("image", "", [pixel_piece(row, images, len(row), cost=len(row)) for row in rows])

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        """The image leads, wherever it was sent."""
        items = items_of(messages)
        text = self.template.render([Message(message.role, [self._spelled(message)]) for message in messages])
        if not items:
            return Prompt(self.template.encode(text))
        patch, row_end, text_start = self.tokenizer.convert_tokens_to_ids([PATCH, ROW_END, TEXT_START])
        grid = [token for item in items for row in item.pieces for token in [*[patch] * row.rows, row_end]]
        token_ids = [*grid, text_start, *self.template.encode(text + ANSWER_START, add_special_tokens=False)]
        return with_spans(Prompt(token_ids), items, np.flatnonzero(np.equal(grid, patch)))

    def _spelled(self, message: Message) -> str:
        """Fuyu's control tokens are ordinary pieces, which any text can spell. So the first character of a typed one
        is written as the token of its byte."""
        text = "".join(part for part in message.parts if isinstance(part, str))
        return self._control_start.sub(lambda first: "".join(f"<0x{byte:02X}>" for byte in first[0].encode()), text)


class LayerNorm(nn.LayerNorm):
    """Adds the residual first. Returns the norm and the new residual."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        total = x if residual is None else x + residual
        return super().forward(total), total


class PersimmonAttention(nn.Module):
    def __init__(self, group: Group, config: Any) -> None:
        super().__init__()
        heads, width, eps = heads_of(group, config), config.hidden_size, config.layer_norm_eps
        self.dim = heads.dim
        # Stored as [head, query/key/value, dim], so a rank's heads are one run of rows.
        self.query_key_value = PackedLinear(width, [("query_key_value", heads.query.times(3 * heads.dim))], bias=True)
        self.q_layernorm = nn.LayerNorm(heads.dim, eps) if config.qk_layernorm else nn.Identity()
        self.k_layernorm = nn.LayerNorm(heads.dim, eps) if config.qk_layernorm else nn.Identity()
        self.dense = RowLinear(group, heads.query.times(heads.dim), width, bias=True)

    def forward(self, x: Tensor, rotation: Rotation, cache: Tensor, paging: Paging) -> Tensor:
        queries, keys, values = self.query_key_value(x).view(len(x), -1, 3, self.dim).unbind(2)
        qkv = torch.cat([self.q_layernorm(queries), self.k_layernorm(keys), values], 1)
        queries = kernels.rotate_and_store(qkv, rotation, cache, paging.slots)
        return self.dense(kernels.paged_attention(queries, cache, paging, self.dim**-0.5))


class Fuyu(DecoderModel):
    renames: ClassVar[Mapping[str, str | None]] = {
        r".*rotary_emb\.inv_freq": None,
        r".*final_layernorm\.": "norm.",
        r".*(layers\.\d+\.mlp)\.dense_h_to_4h": r"\1.fc1",
        r".*(layers\.\d+\.mlp)\.dense_4h_to_h": r"\1.fc2",
        r"(model\.)?language_model\.(model\.)?": "",
        r"(model\.)?vision_embed_tokens\.": "tower.",
    }

    def __init__(self, config: Any, placement: Placement) -> None:
        # One product is too little work to deal out, so the ranks always share it.
        super().__init__(config, replace(placement, tower_group=placement.group))
        self.side: int = config.patch_size
        if self.encodes:
            self.tower = ColumnLinear(placement.group, 3 * self.side**2, self.media_width, bias=True, gather=True)

    def build_layer(self, group: Group, text: Any, index: int) -> nn.Module:
        mlp = MLP(group, text.hidden_size, text.intermediate_size, text.hidden_act)
        return PreNormLayer(self.build_norm(text), PersimmonAttention(group, text), self.build_norm(text), mlp)

    def build_norm(self, text: Any) -> LayerNorm:
        return LayerNorm(text.hidden_size, text.layer_norm_eps)

    def largest_pieces(self) -> list[Piece]:
        patches = 1920 // self.side
        return [blank_piece((patches, 3, self.side, self.side), patches, patches)]

    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        pixels = np.concatenate([piece.arrays["pixels"] for piece in pieces])
        joined = replace(pieces[0], arrays=pieces[0].arrays | {"pixels": pixels})
        patches = normalised([joined], next(self.layers.parameters()))[0]
        return self.tower(patches.permute(0, 2, 3, 1).flatten(1))


FAMILY = Family(FuyuPrompter, Fuyu, read_config)
