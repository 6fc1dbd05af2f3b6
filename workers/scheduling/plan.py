"""One step, as rank 0 describes it to every rank."""

from dataclasses import dataclass, field
from typing import NamedTuple

from shardline.models.contract.prompt import Piece, Prompt
from shardline.workers.requests import Sampling

IN_FLIGHT = -1
"""Stands for a token that an earlier step samples, and that the scheduler has not seen yet."""


class Admission(NamedTuple):
    """A request takes a row of the ranks' tables."""

    row: int
    prompt: Prompt
    """Without its pieces."""
    answer: list[int]
    sampling: Sampling
    blocks: list[int]
    cross_blocks: list[int]


class Chunk(NamedTuple):
    """Consecutive tokens of one request."""

    row: int
    start: int
    token_ids: list[int]
    new_blocks: list[int]
    samples: bool


@dataclass
class Plan:
    admissions: list[Admission] = field(default_factory=list)
    encode: dict[bytes, Piece] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    """Single tokens first, each group by rising length, which is the order that attention wants."""
    masks: dict[int, bytes] = field(default_factory=dict)
    """For the rows that sample under a schema, a bit for each token that they may choose."""
    forget: list[bytes] = field(default_factory=list)
    """Encoded pieces to drop after this step."""
