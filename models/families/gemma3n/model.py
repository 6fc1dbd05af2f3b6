"""Gemma 3n's towers and decoder, and how its layers are dealt to a pipeline's stages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from shardline.models.blocks.decoder import heads_of
from shardline.models.blocks.pixels import blank_piece
from shardline.models.blocks.rotary import Rotary, rotary_frequencies
from shardline.models.contract.model import Batch, CacheSpec, Model, Placement
from shardline.models.contract.prompt import Piece
from shardline.models.errors import SetupError
from shardline.models.families.gemma3n.config import CELL_PIXELS, CELLS, audio_piece, image_size
from shardline.models.families.gemma3n.layers import Layer, LayerInputs, kv_owners
from shardline.models.families.gemma3n.towers import AudioTower, ImageTower, frames_per_row
from shardline.models.kernels.layout import Paging
from shardline.models.parallel.layers import ColumnLinear, VocabEmbedding
from shardline.models.parallel.split import deal


def stage_layers(text: Any, placement: Placement) -> range:
    """An even share, except that the last stage takes every layer that lends or borrows keys and values."""
    count, stages = text.num_hidden_layers, placement.stages
    lender = min((owner for index, owner in enumerate(kv_owners(text)) if owner != index), default=count)
    if stages > lender + 1:
        raise SetupError(
            f"A pipeline of {stages} stages is too long: layers {lender} to {count - 1} share keys and values and "
            f"must be on one stage, which allows at most {lender + 1}."
        )
    if deal(count, stages)[-1].start <= lender or lender == count:
        return placement.layers(count)
    return range(lender, count) if placement.is_last else deal(lender, stages - 1)[placement.stage]


class Gemma3n(Model):
    renames: ClassVar[Mapping[str, str | None]] = {
        r"model\.language_model\.(embed_tokens_per_layer|per_layer_)": r"layer_inputs.\1",
        r"model\.language_model\.": "",
        r"model\.vision_tower\.": "tower_image.",
        r"model\.embed_vision\.": "tower_image.embedder.",
        r"model\.audio_tower\.": "tower_audio.",
        r"model\.embed_audio\.": "tower_audio.embedder.",
    }
    adaptable = ("layers.", "layer_inputs.", "altup_")

    def __init__(self, config: Any, placement: Placement) -> None:
        super().__init__(config, placement)
        text, group = config.text_config, placement.group
        width, heads = text.hidden_size, heads_of(group, text)
        self.held, self.owners = stage_layers(text, placement), kv_owners(text)
        # Published checkpoints hold key and value weights even for the layers that never compute either.
        borrowers = [index for index, owner in enumerate(self.owners) if owner != index]
        self.unread = tuple(f"layers.{index}.self_attn.{part}_" for index in borrowers for part in "kv")
        self.owning = sum(self.owners[index] == index for index in self.held)
        self.cache_spec = CacheSpec(self.owning, len(heads.kv), heads.dim)
        self.media_width = width
        # The streams, and the token's embedding, from which each stage makes its layers' inputs.
        self.carry_width = (text.altup_num_inputs + 1) * width
        self.rotaries = nn.ModuleDict(
            {kind: Rotary(rotary_frequencies(text.rope_parameters[kind], heads.dim)) for kind in text.layer_types}
        )
        self.layer_inputs = LayerInputs(group, text, self.held)
        self.layers = nn.ModuleDict({str(index): Layer(group, text, index) for index in self.held})

        def projections() -> nn.ModuleList:
            return nn.ModuleList(
                ColumnLinear(group, width, width, gather=True) for _ in range(1, text.altup_num_inputs)
            )

        if placement.is_first:
            self.embed_tokens = VocabEmbedding(group, text.vocab_size, width)
            self.embed_scale = torch.tensor(width**0.5, device="cpu").item()  # Rounded to the model's type.
            self.altup_projections = projections()
            self.tower_image = ImageTower(config.vision_config, width)
            self.tower_audio = AudioTower(config.audio_config, width)
        if placement.is_last:
            self.altup_unembed_projections = projections()
            self.norm = nn.RMSNorm(width, text.rms_norm_eps)
            self.lm_head = ColumnLinear(group, width, text.vocab_size, gather=True)
        if config.tie_word_embeddings:
            self.tied["lm_head.weight"] = "embed_tokens.weight"

    def largest_pieces(self) -> list[Piece]:
        config, audio = self.config, self.config.audio_config
        side = math.isqrt(config.vision_soft_tokens_per_image) * CELLS * CELL_PIXELS
        silence = np.zeros((config.audio_soft_tokens_per_image * frames_per_row(audio), audio.input_feat_size), "f4")
        return [blank_piece((3, side, side), *image_size(config)), audio_piece(config, silence)]

    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        return (self.tower_audio if pieces[0].modality == "audio" else self.tower_image)(pieces)

    def embed(self, batch: Batch) -> Tensor:
        x = self.embed_tokens(batch.token_ids).mul_(self.embed_scale)
        for tower in (self.tower_image, self.tower_audio):
            x = tower.embedder.overlay(batch.token_ids, x)
        if batch.media is not None and batch.media_index is not None:
            x.index_copy_(0, batch.media_index, batch.media)
        return x

    def forward(self, batch: Batch, carried: Tensor | None) -> Tensor:
        """On the last stage, only the row of each sequence's last token means anything: no other is sampled from."""
        if carried is None:
            embedded = self.embed(batch)
            streams = matched(embedded, [project(embedded) for project in self.altup_projections])
        else:
            carried = carried.unflatten(1, (-1, self.media_width))
            embedded, streams = carried[:, 0].contiguous(), carried[:, 1:]
        inputs, paging = self.layer_inputs(batch.token_ids, embedded), batch.paging
        streams = self._run(self.held[: self.owning], streams, inputs, batch)
        if not self.placement.is_last:
            return torch.cat([embedded[:, None], streams], 1).flatten(1)
        if len(streams) == len(paging.counts):
            return self._finish(streams, inputs, batch)
        # The remaining layers store nothing, so the rest of a prompt need not pass through them.
        last = paging.starts[1:] - 1
        batch = replace(batch, positions=batch.positions[:, last], paging=last_queries(paging, last))
        return torch.zeros_like(embedded).index_copy_(0, last, self._finish(streams[last], inputs[last], batch))

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.lm_head(hidden), self.config.text_config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _run(self, layers: range, streams: Tensor, inputs: Tensor, batch: Batch) -> Tensor:
        rotations = {kind: rotary(batch.positions) for kind, rotary in self.rotaries.items()}
        kinds, first = self.config.text_config.layer_types, self.held.start
        for index in layers:
            layer, cache = self.layers[str(index)], batch.caches[self.owners[index] - first]
            streams = layer(streams, inputs[:, index - first], rotations[kinds[index]], cache, batch.paging)
        return streams

    def _finish(self, streams: Tensor, inputs: Tensor, batch: Batch) -> Tensor:
        first, *others = self._run(self.held[self.owning :], streams, inputs, batch).transpose(0, 1).contiguous()
        projected = [project(x) for project, x in zip(self.altup_unembed_projections, others, strict=True)]
        return self.norm(matched(first, projected).mean(1))


def matched(first: Tensor, others: Sequence[Tensor]) -> Tensor:
    """All the streams as [tokens, streams, width], the others scaled to the magnitude of the first."""
    streams = torch.stack([first, *others], 1)
    power = streams.float().square().mean(-1, keepdim=True)
    streams[:, 1:].mul_((power[:, :1] / power[:, 1:].clamp(min=1e-5)).sqrt_())
    return streams


def last_queries(paging: Paging, last: Tensor) -> Paging:
    """The paging of a step in which each sequence has only its query token at `last`."""
    starts = torch.arange(len(last) + 1, dtype=paging.starts.dtype, device=last.device)
    slots, first, end = paging.slots[last], paging.first[last], paging.end[last]
    return replace(paging, slots=slots, starts=starts, first=first, end=end, counts=[1] * len(last), memo={})
