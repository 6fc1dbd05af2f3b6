"""Takes each piece's tiles through SigLIP and the projector, and keeps the embeddings that its `picks` list."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from shardline.models.blocks.decoder import DecoderModel
from shardline.models.blocks.mlp import MLP
from shardline.models.blocks.pixels import blank_piece, normalised
from shardline.models.blocks.vit import VisionTower, depth_of
from shardline.models.contract.model import Placement
from shardline.models.contract.prompt import Piece
from shardline.models.families.hyperclovax.abstractor import Abstractor
from shardline.models.families.hyperclovax.config import canvases, patches_across, side_of
from shardline.models.families.hyperclovax.prompter import NEWLINE, with_picks
from shardline.models.parallel.layers import ColumnLinear
from shardline.models.transfer import upload


class HyperCLOVAX(DecoderModel):
    renames: ClassVar[Mapping[str, str | None]] = {
        r"language_model\.(model\.)?": "",
        r"(vision_model\.)+(head|post_layernorm)\.": None,
        r"(vision_model\.)+(embeddings|encoder)\.": "tower.",
        r"mm_projector\.net\.0\.": "tower_projector.before.",
        r"mm_projector\.net\.2\.": "tower_projector.after.",
        r"mm_projector\.readout\.0\.": "tower_projector.readout.fc1.",
        r"mm_projector\.readout\.2\.": "tower_projector.readout.fc2.",
        r"mm_projector\.": "tower_projector.",
    }

    def __init__(self, config: Any, placement: Placement) -> None:
        super().__init__(config, placement)
        vision = config.vision_config
        depth = depth_of(vision, config.use_nth_layer)
        self.unread = tuple(f"tower.layers.{index}." for index in range(depth, vision.num_hidden_layers))
        if self.encodes:
            self.tower = VisionTower(placement.tower_group, vision, depth)
            self.tower_projector = self.build_projector(config.mm_projector_type)
            self.image_newline = nn.Parameter(torch.empty(self.media_width))

    def build_projector(self, kind: str) -> nn.Module:
        group, width = self.placement.tower_group, self.config.vision_config.hidden_size
        if kind == "cabstractor":
            return Abstractor(group, self.config, self.tower.patches)
        if kind == "linear":
            return ColumnLinear(group, width, self.media_width, bias=True, gather=True)
        return MLP(group, width, 2 * width if kind == "inverted_mlp" else width, "gelu", self.media_width)

    def largest_pieces(self) -> list[Piece]:
        tile = self.config.vision_config.image_size
        side = max(side_of(self.config, kind) for kind in ("image", "video_slow", "video_fast"))
        tiles = max(width for width, _ in canvases(self.config)) // tile
        rows = side * (tiles * side + 1)
        blank = blank_piece((tiles, 3, tile, tile), rows, tiles * patches_across(self.config) ** 2)
        return [with_picks(blank, side, np.full(rows, NEWLINE))]

    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        tiles = [normalised([piece], self.image_newline)[0] for piece in pieces]
        states = self.tower(torch.cat(tiles)).split([len(each) for each in tiles])
        squares: dict[int, Tensor] = {}
        for side in sorted({int(piece.arrays["side"]) for piece in pieces}):
            alike = {index: states[index] for index, piece in enumerate(pieces) if piece.arrays["side"] == side}
            projected = self.project(torch.cat([*alike.values()]), side)
            squares |= zip(alike, projected.split([len(each) for each in alike.values()]), strict=True)
        tables = (torch.cat([squares[index].flatten(0, 1), self.image_newline[None]]) for index in range(len(pieces)))
        picks = (upload(piece.arrays["picks"].copy(), self.image_newline.device) for piece in pieces)
        return torch.cat([table[kept] for table, kept in zip(tables, picks, strict=True)])

    def project(self, states: Tensor, side: int) -> Tensor:
        projector = self.tower_projector
        return projector(states, side) if isinstance(projector, Abstractor) else projector(states)
