"""Gemma 3n's towers: timm's MobileNet and transformers' conformer, whole on every rank."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Gemma3nAudioEncoder

from shardline.models.blocks.pixels import normalised
from shardline.models.contract.prompt import Piece
from shardline.models.loading.building import Derived, real_buffers
from shardline.models.parallel.layers import Linear
from shardline.models.transfer import upload


class Embedder(Derived):
    """Brings a tower's states into the decoder's space. It also embeds the tokens that end and pad its modality."""

    tokens: Tensor

    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        self.offset = config.vocab_offset
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.hard_embedding_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.soft_embedding_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.embedding_projection = Linear(config.hidden_size, width)
        self.output_norm = nn.RMSNorm(width, config.rms_norm_eps, elementwise_affine=False)

    def derive(self) -> None:
        tokens = self.output_norm(self.embedding_projection(self.hard_embedding_norm(self.embedding.weight)))
        self.register_buffer("tokens", tokens, persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        normed = self.soft_embedding_norm(states.to(self.tokens.dtype).contiguous())
        return self.output_norm(self.embedding_projection(normed))

    def overlay(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """Replace the embeddings of this modality's tokens."""
        wanted = token_ids - self.offset
        rows = wanted.clamp(0, len(self.tokens) - 1)
        return torch.where((rows == wanted)[:, None], self.tokens[rows], embedded)


class ImageTower(nn.Module):
    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        self.timm_model = timm.create_model(config.architecture, num_classes=0, **config.model_args or {})
        if next(self.timm_model.parameters()).dtype == torch.float16:
            self.timm_model.float()  # The trained convolutions overflow float16.
        self.embedder = Embedder(config, width)

    def forward(self, pieces: Sequence[Piece]) -> Tensor:
        maps = self.timm_model(normalised(pieces, next(self.timm_model.parameters())))
        return self.embedder(maps.permute(0, 2, 3, 1).flatten(0, 2) * maps.shape[1] ** 0.5)


class AudioEncoder(Gemma3nAudioEncoder):
    def init_weights(self) -> None:
        """Do nothing. The weights will be loaded, and transformers would patch `torch.nn.init` for every thread."""


class AudioTower(nn.Module):
    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        with real_buffers():
            encoder = AudioEncoder(config)
        for path, module in list(encoder.named_modules()):
            if isinstance(module, nn.Linear):
                encoder.set_submodule(path, Linear(module.in_features, module.out_features, module.bias is not None))
        self.subsample_conv_projection, self.conformer = encoder.subsample_conv_projection, encoder.conformer
        self.reduction = config.conf_reduction_factor
        self.embedder = Embedder(config, width)

    def forward(self, pieces: Sequence[Piece]) -> Tensor:
        padding = self.embedder.tokens[-1]
        # The convolutions look ahead, so padding before them would make a clip's answer depend on its batch.
        spectra = [upload(piece.arrays["features"].copy(), padding.device).to(padding.dtype) for piece in pieces]
        clips = [self.subsample_conv_projection(spectrum[None])[0] for spectrum in spectra]
        x = pad_sequence(clips, batch_first=True)
        padded = upload(np.arange(x.shape[1]) >= np.array([[len(clip)] for clip in clips]), x.device)
        for block in self.conformer:
            x = block(x, padded)
        rows = padding.repeat(len(pieces), pieces[0].rows, 1)
        heard, padded = self.embedder(x[:, :: self.reduction]), padded[:, :: self.reduction, None]
        rows[:, : heard.shape[1]] = torch.where(padded, padding, heard)
        return rows.flatten(0, 1)


def frames_per_row(audio: Any) -> int:
    """How many spectrogram frames become one embedding."""
    return math.prod(time for time, _ in audio.sscp_conv_stride_size) * audio.conf_reduction_factor
