"""Where a rank's slices come from: safetensors files, or a random generator."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardline.models.contract.model import Model
from shardline.models.errors import SetupError
from shardline.models.loading.quantized import ACTIVATION_SCALES, EIGHT_BIT, Scheme, restore
from shardline.models.loading.weight_files import weight_files
from shardline.models.parallel.layers import Cut

MAPPED_VALUES = 2**24
"""A file is mapped afresh once tensors of this many values have been read, so that their pages do not stay resident.
Mapping it parses its whole header, which is too slow to do for each small tensor."""


class Weights(Protocol):
    tied: dict[str, str]
    """The tensors that are read from another, each with that other's name."""

    def read(self, cut: Cut) -> Tensor:
        """Return a slice on the device. Its type is converted there, since a GPU rank has one host thread."""


class Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    """The tensors in a folder, under the model's names for them."""

    def __init__(
        self,
        folder: Path,
        model: Model,
        shapes: Mapping[str, tuple[int, ...]],
        scheme: Scheme | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        """`shapes` is what the whole model reads, on all its stages. The checkpoint must hold exactly that."""
        self.tied: dict[str, str] = {}
        self._device = device
        self._places: dict[str, tuple[Path, str]] = {}
        self._scales: dict[str, tuple[Path, tuple[int, int]]] = {}
        self._mapped: dict[Path, Any] = {}
        self._values_read = 0
        entries = {stored: entry for path in weight_files(folder) for stored, entry in _header(path).items()}
        if scheme:
            entries = self._set_scales_aside(entries, scheme)
        found = {model.rename(stored): entry.shape for stored, entry in entries.items()}
        # transformers 5 saves stacked experts transposed. A square stack cannot show that, so all of them go together.
        stacks = {name: (s[0], s[2], s[1]) for name, s in shapes.items() if ".experts." in name and len(s) == 3}
        self._transposed = stacks if all(found.get(name) == shape for name, shape in stacks.items()) else {}
        for stored, (path, shape, dtype) in entries.items():
            if (name := model.rename(stored)) is None:
                continue
            if name not in shapes:
                raise SetupError(f"The checkpoint's tensor {stored} is not part of this model.")
            if shape != shapes[name] and name not in self._transposed:
                raise SetupError(f"The tensor {stored} has shape {shape}, but the config implies {shapes[name]}.")
            if dtype.startswith(("F8", "I8", "U8")) and stored not in self._scales:
                raise SetupError(
                    f"The tensor {stored} is {dtype}, but has no scales of a scheme that the config names."
                )
            self._places[name] = path, stored
        for name, stand_in in model.tied.items():
            if stand_in in self._places and name not in self._places:
                self._places[name], self.tied[name] = self._places[stand_in], stand_in
        if missing := [name for name in shapes if name not in self._places]:
            raise SetupError(f"The checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}.")

    def read(self, cut: Cut) -> Tensor:
        if cut.name in self._transposed:
            return self._slice(replace(cut, dim=(0, 2, 1)[cut.dim])).to(self._device).mT
        values, stored = self._slice(cut).to(self._device), self._places[cut.name][1]
        if stored not in self._scales:
            return values
        path, tile = self._scales[stored]
        return restore(values, self._file(path).get_tensor(f"{stored}_scale").to(self._device), tile, cut)

    def _set_scales_aside(self, entries: dict[str, Entry], scheme: Scheme) -> dict[str, Entry]:
        """Note each 8-bit weight's scales, and return the entries that are not scales."""
        rest = {stored: entry for stored, entry in entries.items() if not stored.endswith(ACTIVATION_SCALES)}
        for stored, entry in entries.items():
            if entry.dtype in EIGHT_BIT and (scales := rest.pop(f"{stored}_scale", None)):
                self._scales[stored] = scales.path, scheme.tile(stored, entry.shape, scales.shape)
        return rest

    def _slice(self, cut: Cut) -> Tensor:
        path, stored = self._places[cut.name]
        if self._values_read > MAPPED_VALUES:
            self._mapped, self._values_read = {}, 0
        self._values_read += math.prod(cut.shape)
        if cut.held is None:
            return self._file(path).get_tensor(stored)
        return self._file(path).get_slice(stored)[(slice(None),) * cut.dim + (slice(cut.held.start, cut.held.stop),)]

    def _file(self, path: Path) -> Any:
        if path not in self._mapped:
            self._mapped[path] = safe_open(path, "pt")
        return self._mapped[path]


class RandomWeights:
    """For benchmarks: of a size that keeps activations in range, and the same for the same slice."""

    def __init__(self, device: torch.device) -> None:
        self.tied: dict[str, str] = {}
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


def _header(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {name: Entry(path, tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}
    except (OSError, SafetensorError) as error:
        raise SetupError(f"{path} is not a readable safetensors file: {error}.") from None
