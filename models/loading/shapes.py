"""A model's shards without their weights."""

from pathlib import Path

import torch

from shardline.models.contract.model import Model, Placement
from shardline.models.loading.loader import build
from shardline.models.loading.quantized import read_scheme
from shardline.models.parallel.group import Group
from shardline.models.registry import identify


def outline(folder: Path, tp: int, pp: int, shard_towers: bool = False, rank: int = 0) -> list[Model]:
    """One rank of each stage, on the meta device. Raises SetupError if the model cannot be split so."""
    family, config = identify(folder)
    read_scheme(folder)
    group = Group(rank, tp)
    placements = (Placement(group, group if shard_towers else Group(), stage, pp) for stage in range(pp))
    return [build(family, config, placement, torch.bfloat16) for placement in placements]
