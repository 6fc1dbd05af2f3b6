"""The data that a request passes through, from decoded media to token ids. Plain values, so that they pickle."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Modality = Literal["image", "audio", "video"]
Indices = NDArray[np.int64]
Factors = dict[str, tuple[NDArray[np.float32], NDArray[np.float32]]]
"""An adapter's A and scaled B, by the name of the weight that their product is added to."""


@dataclass
class Piece:
    """The least that a tower can encode alone: a tile, a frame, a clip. Scheduled, dealt to ranks and cached whole."""

    modality: Modality
    arrays: dict[str, NDArray[Any]]
    rows: int
    """How many embeddings it becomes."""
    cost: int
    """How many tokens it is inside the tower."""

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


@dataclass
class Item:
    """One image, sound or video after the family's processor."""

    modality: Modality
    text: str
    """What its marker in the rendered template expands to."""
    pieces: list[Piece]
    layout: Any = None
    """Whatever else the family needs to build a prompt, such as a grid shape."""
    digest: bytes = b""
    """Names the file and the options that it was processed with. The gateway sets it."""


@dataclass
class Message:
    role: str
    parts: list[str | Item]


@dataclass
class Span:
    """Where the embeddings of one piece go."""

    key: bytes
    positions: Indices
    """One for each embedding. They ascend, and need not be adjacent. In a prompt, spans do not interleave."""
    cost: int


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. Its digest is its identity, wherever it lies and whatever it is called."""

    folder: str
    digest: str


@dataclass
class Seat:
    """Where a replica's ranks keep an adapter. On rank 0, the requests that use it share this."""

    index: int
    factors: Factors | None
    """Until the ranks have them."""

    def hand_over(self) -> "Seat":
        """What the ranks are told. Only the first call gives the factors."""
        told, self.factors = Seat(self.index, self.factors), None
        return told


@dataclass
class Prompt:
    token_ids: list[int]
    spans: list[Span] = field(default_factory=list)
    pieces: dict[bytes, Piece] = field(default_factory=dict)
    positions: Indices | None = None
    """Rotary positions as [axes, tokens], if not 0, 1, 2... The answer continues from the largest plus one."""
    tags: Indices | None = None
    """A label for each token, which the model gets back in its batch. The answer's tokens are tagged 0."""
    cross_length: int = 0
    """If positive, spans index a separate memory of this length, which the model reads by cross-attention."""
    cross_ranges: Indices | None = None
    """The first and past-the-last memory row that each token sees, as [2, tokens]. The answer inherits the last."""
    adapter: Adapter | None = None
    seat: Seat | None = None
    """The adapter's. The replica sets it."""
