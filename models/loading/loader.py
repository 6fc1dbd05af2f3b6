"""Builds a model on the meta device and fills it with one rank's slices."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardline.models.blocks.experts import Experts
from shardline.models.contract.model import Model, Placement
from shardline.models.loading.building import Derived, building
from shardline.models.loading.precision import Precision
from shardline.models.loading.quantized import read_scheme
from shardline.models.loading.weights import Checkpoint, RandomWeights, Weights
from shardline.models.parallel.layers import Cut, Linear, Sharded
from shardline.models.registry import Family, identify


def load_model(
    folder: Path,
    placement: Placement,
    device: torch.device,
    precision: Precision,
    random_weights: bool = False,
    on_progress: Callable[[], None] = lambda: None,
) -> Model:
    family, config = identify(folder)
    scheme = read_scheme(folder)
    model = build(family, config, placement, precision.dtype)
    weights: Weights
    if random_weights:
        weights = RandomWeights(device)
    else:
        whole = model if placement.stages == 1 else build(family, config, Placement(), precision.dtype)
        weights = Checkpoint(folder, model, tensor_shapes(whole), scheme, device)
    stand_ins: dict[Cut, Tensor] = {}

    def read(cut: Cut, dtype: torch.dtype) -> Tensor:
        """Read a slice. A head that is tied to the embedding shares its memory."""
        if (source := replace(cut, name=weights.tied.get(cut.name, ""))) in stand_ins:
            return stand_ins[source]
        values = weights.read(cut).to(dtype, copy=True)
        if cut.name in weights.tied.values():
            stand_ins[cut] = values
        return values

    for path, module in model.named_modules():
        for name, empty, cuts in _needs(path, module):
            slices = [read(cut, empty.dtype) for cut in cuts]
            value = (torch.cat(slices) if len(slices) > 1 else slices[0]).reshape(empty.shape).contiguous()
            setattr(module, name, nn.Parameter(value, False) if isinstance(empty, nn.Parameter) else value)
            on_progress()
        if isinstance(module, Linear):
            module.pack(precision.packer(path))
        elif isinstance(module, Experts):
            module.pack(precision.experts)
    for module in model.to(device).eval().modules():
        if isinstance(module, Derived):
            module.derive()
        # nn.Module finds these only after an ordinary lookup has failed, which a decode step pays hundreds of times.
        vars(module).update(module._modules | module._parameters)
    return model


def build(family: Family, config: Any, placement: Placement, dtype: torch.dtype) -> Model:
    """A model without storage. Parameters that name no type of their own get `dtype`."""
    with building("meta", dtype):
        return family.model(config, placement)


def tensor_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """The checkpoint tensors that an unloaded model reads, with their full shapes."""
    needs = (need for path, module in model.named_modules() for need in _needs(path, module))
    return {cut.name: cut.shape for _, _, cuts in needs for cut in cuts}


def _needs(path: str, module: nn.Module) -> Iterator[tuple[str, Tensor, list[Cut]]]:
    buffers = [
        item for item in module.named_buffers(recurse=False) if item[0] not in module._non_persistent_buffers_set
    ]
    for name, tensor in [*module.named_parameters(recurse=False), *buffers]:
        whole = Cut(f"{path}.{name}".lstrip("."), tuple(tensor.shape))
        yield name, tensor, module.cuts(path, name) if isinstance(module, Sharded) else [whole]
