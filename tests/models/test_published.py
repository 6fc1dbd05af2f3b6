"""Every family builds at its published size, and reads exactly its published tensors."""

import json

import pytest
import torch

from shardline.models.contract.model import Placement
from shardline.models.loading.loader import build, tensor_shapes
from shardline.models.parallel.group import Group
from shardline.models.registry import identify
from tests.families import SUBJECTS


@pytest.mark.parametrize("name", SUBJECTS)
def test_every_published_tensor_has_its_place_at_any_size(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SUBJECTS[name].published_config()))
    family, config = identify(tmp_path)
    published = SUBJECTS[name].published_shapes()
    for size in range(1, 9):
        group = Group(size - 1, size)
        model = build(family, config, Placement(group, group), torch.bfloat16)
        stored = {model.rename(name): shape for name, shape in published.items() if model.rename(name)}
        tied = {name: stored[stand_in] for name, stand_in in model.tied.items()}
        assert tensor_shapes(model) == tied | stored
