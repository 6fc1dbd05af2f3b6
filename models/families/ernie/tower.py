"""ERNIE's vision transformer, and the resampler that merges its patches over space and then over time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardline.models.blocks.decoder import RMSNorm
from shardline.models.blocks.grid_vit import GridLayer, GridRotary, cut_patches, pixel_runs
from shardline.models.contract.prompt import Piece
from shardline.models.parallel.group import Group
from shardline.models.parallel.layers import ColumnLinear, Linear, RowLinear


class Tower(nn.Module):
    def __init__(self, group: Group, vision: Any) -> None:
        super().__init__()
        width, heads, eps = vision.hidden_size, vision.num_heads, vision.rms_norm_eps
        self.patch, self.merge = vision.patch_size, vision.spatial_merge_size
        self.patch_embed = Linear(3 * self.patch**2, width)
        self.rotary = GridRotary(vision)
        self.blocks = nn.ModuleList(
            GridLayer(group, width, vision.intermediate_size, heads, vision.hidden_act, eps)
            for _ in range(vision.depth)
        )
        self.ln = nn.LayerNorm(width, eps)

    def forward(self, pieces: Sequence[Piece]) -> Tensor:
        """The patches of all the pieces' frames, end to end."""
        cut = [cut_patches(run.flatten(0, 1), self.patch, self.merge) for run in pixel_runs(pieces, self.ln.weight)]
        patches, grids = zip(*cut, strict=True)
        x, rotation = self.patch_embed(torch.cat(patches)), self.rotary(grids)
        for block in self.blocks:
            x = block(x, rotation, grids)
        return self.ln(x)


class Resampler(nn.Module):
    def __init__(self, group: Group, vision: Any, text: Any) -> None:
        super().__init__()
        self.width = width = vision.hidden_size * vision.spatial_merge_size**2
        self.spatial_linear = _merger(group, width, width, vision.rms_norm_eps)
        self.temporal_linear = _merger(group, 2 * width, width, vision.rms_norm_eps)
        self.mlp = ColumnLinear(group, width, text.hidden_size, bias=True, gather=True)
        self.after_norm = RMSNorm(text.hidden_size, text.rms_norm_eps)

    def forward(self, patches: Tensor, pieces: Sequence[Piece]) -> Tensor:
        cells = self.spatial_linear(patches.view(-1, self.width))
        by_piece = cells.split([len(piece.arrays["pixels"]) * piece.rows for piece in pieces])
        # A piece's first frame goes beside its last, so an image pairs with itself.
        first = torch.cat([own[: piece.rows] for own, piece in zip(by_piece, pieces, strict=True)])
        last = torch.cat([own[-piece.rows :] for own, piece in zip(by_piece, pieces, strict=True)])
        return self.after_norm(self.mlp(self.temporal_linear(torch.cat([first, last], 1))))[0]


def _merger(group: Group, inputs: int, width: int, eps: float) -> nn.Sequential:
    inner = ColumnLinear(group, inputs, width, bias=True)
    return nn.Sequential(inner, nn.GELU(), RowLinear(group, inner.share, width, bias=True), nn.LayerNorm(width, eps))
