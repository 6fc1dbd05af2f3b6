"""What goes into the engine and what comes out."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardline.models.contract.prompt import Prompt

Finish = Literal["stop", "length", "stuck"]
"""An output that is "stuck" has no token: its schema could not be followed any further."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logprobs: int | None = None
    """If set, report each token's log-probability and that many of the likeliest tokens."""
    stop_tokens: frozenset[int] = frozenset()
    json_schema: str = ""
    """If set, a stop token comes only after JSON that satisfies it."""

    @property
    def is_penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass
class Request:
    id: int
    prompt: Prompt
    sampling: Sampling
    answer: list[int] = field(default_factory=list)
    """Tokens already produced elsewhere, which this request continues."""
    tenant: bytes = b""
    """Requests share cached prefixes only within a tenant, and tenants share a replica equally."""
    priority: int = 0
    """Among one tenant's requests, a lower number is served first."""


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


class Sample(NamedTuple):
    token: int
    logprobs: Logprobs | None


class Output(NamedTuple):
    request_id: int
    token: int
    logprobs: Logprobs | None
    finish: Finish | None
    cached_tokens: int
