"""The ranks' half of a family: a shard of the model, and the batches that it runs on."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from shardline.models.contract.prompt import Piece
from shardline.models.errors import SetupError
from shardline.models.kernels.layout import Paging
from shardline.models.parallel.group import Group
from shardline.models.parallel.split import deal


@dataclass(frozen=True)
class Placement:
    """Which part of a model one rank holds."""

    group: Group = field(default_factory=Group)
    """The ranks that share each decoder layer."""
    tower_group: Group = field(default_factory=Group)
    """The ranks that share each tower layer: this rank alone, unless encoders are tensor-parallel."""
    stage: int = 0
    stages: int = 1

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, count: int) -> range:
        if self.stages > count:
            raise SetupError(f"A pipeline of {self.stages} stages is longer than the model's {count} layers.")
        return deal(count, self.stages)[self.stage]


@dataclass(frozen=True)
class CacheSpec:
    """The keys and values that this rank keeps for each token."""

    layers: int
    kv_heads: int
    head_dim: int


@dataclass
class Batch:
    """The tokens of one step, from all its requests, end to end."""

    token_ids: Tensor
    positions: Tensor
    """Rotary positions as [axes, tokens]."""
    tags: Tensor | None
    """None if they are all 0."""
    caches: Sequence[Tensor]
    """One for each layer of the cache spec."""
    paging: Paging
    media: Tensor | None = None
    """Tower outputs. They replace the embeddings at `media_index`, or with cross-attention go to `cross.slots`."""
    media_index: Tensor | None = None
    cross: Paging | None = None
    """The requests' cross-attention memories, if any has one. Their blocks come from the same caches."""


class Model(nn.Module, ABC):
    """Built on the meta device, then filled by the loader. Nothing about a request is ever stored on it."""

    renames: ClassVar[Mapping[str, str | None]] = {}
    """Patterns for the start of a checkpoint's tensor name, each with its replacement, or None to leave the tensor
    unread. The first match wins."""
    position_axes: ClassVar[int] = 1
    cross_attends: ClassVar[bool] = False
    fits_float16: ClassVar[bool] = False
    """Whether activations are known to stay in range, so that a GPU may run a float16 checkpoint in float16."""
    adaptable: ClassVar[tuple[str, ...]] = ("layers.",)
    """How the paths of the linear layers that take LoRA adapters begin."""

    cache_spec: CacheSpec
    media_width: int
    """The width of `encode`'s rows."""
    carry_width: int
    """The width of what one pipeline stage hands to the next."""

    def __init__(self, config: Any, placement: Placement) -> None:
        super().__init__()
        self.config, self.placement = config, placement
        self.encodes = placement.is_first
        """Whether this stage reads `Batch.media`, and so holds the towers."""
        self.tied: dict[str, str] = {}
        """Tensors that a checkpoint may leave out, each with the one that stands in for it."""
        self.unread: tuple[str, ...] = ()
        """How the tensors that this config never uses begin, once renamed."""

    def rename(self, name: str) -> str | None:
        for pattern, replacement in self.renames.items():
            if match := re.match(pattern, name):
                if replacement is None:
                    return None
                name = match.expand(replacement) + name[match.end() :]
                break
        return None if name.startswith(self.unread) else name

    @abstractmethod
    def largest_pieces(self) -> list[Piece]:
        """Return the costliest piece of each tower, to size memory by."""

    def small_pieces(self) -> list[Piece]:
        """Return a cheap piece of each tower, to check its kernels with."""
        return self.largest_pieces()

    @abstractmethod
    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        """The embeddings of pieces of one modality, end to end."""

    @abstractmethod
    def forward(self, batch: Batch, carried: Tensor | None) -> Tensor:
        """Run this stage's layers, on `carried` if a stage comes before. The last stage's result goes to `logits`."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...
