"""Where a rank's slices come from: safetensors files, or a random generator."""

import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardline.models.contract.model import Model
from shardline.models.errors import SetupError
from shardline.models.parallel.layers import Cut


class Weights(Protocol):
    def read(self, cut: Cut) -> Tensor: ...


class Checkpoint:
    """The tensors in a folder, under the model's names for them."""

    def __init__(self, folder: Path, model: Model, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` is what the whole model reads, on all its stages. The checkpoint must hold exactly that."""
        self._places: dict[str, tuple[Path, str]] = {}
        headers = {path: _header(path) for path in _files(folder)}
        found = {model.rename(stored): shape for header in headers.values() for stored, shape in header.items()}
        # transformers 5 saves stacked experts transposed. A square stack cannot show that, so all of them go together.
        stacks = {name: (s[0], s[2], s[1]) for name, s in shapes.items() if ".experts." in name and len(s) == 3}
        self._transposed = stacks if all(found.get(name) == shape for name, shape in stacks.items()) else {}
        for path, header in headers.items():
            for stored, shape in header.items():
                if (name := model.rename(stored)) is None:
                    continue
                if name not in shapes:
                    raise SetupError(f"The checkpoint's tensor {stored} is not part of this model.")
                if shape != shapes[name] and name not in self._transposed:
                    raise SetupError(f"The tensor {stored} has shape {shape}, but the config implies {shapes[name]}.")
                self._places[name] = path, stored
        for name, stand_in in model.tied.items():
            if stand_in in self._places:
                self._places.setdefault(name, self._places[stand_in])
        if missing := [name for name in shapes if name not in self._places]:
            raise SetupError(f"The checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}.")

    def read(self, cut: Cut) -> Tensor:
        if cut.name in self._transposed:
            return self._slice(replace(cut, dim=(0, 2, 1)[cut.dim])).mT
        return self._slice(cut)

    def _slice(self, cut: Cut) -> Tensor:
        path, stored = self._places[cut.name]
        # The file is mapped afresh for each tensor, so that pages already read do not stay resident.
        with safe_open(path, "pt") as file:
            if cut.held is None:
                return file.get_tensor(stored)
            return file.get_slice(stored)[(slice(None),) * cut.dim + (slice(cut.held.start, cut.held.stop),)]


class RandomWeights:
    """For benchmarks: of a size that keeps activations in range, and the same for the same slice."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def read(self, cut: Cut) -> Tensor:
        shape = list(cut.shape)
        if cut.held is not None:
            shape[cut.dim] = len(cut.held)
        self._generator.manual_seed(zlib.crc32(repr(cut).encode()))
        values = torch.empty(shape, dtype=torch.float32, device=self._generator.device)
        values.uniform_(-1, 1, generator=self._generator)
        if len(shape) > 1:
            return values.mul_(math.prod(cut.shape[1:]) ** -0.5)
        return values.mul_(0.02).add_(not cut.name.endswith("bias"))


def _files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if (index := folder / "model.safetensors.index.json").exists():
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise SetupError(f"{folder} has no model.safetensors or index of them; pickled weights are never loaded.")


def _header(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(path, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise SetupError(f"{path} is not a readable safetensors file: {error}.") from None
