"""What the controller, the gateways and the replicas tell each other."""

from dataclasses import dataclass, field
from typing import NamedTuple

from shardline.cluster.config import ModelSpec
from shardline.workers.collectives.wire import Address
from shardline.workers.settings import Limits
from shardline.workers.startup.progress import Phase


class Endpoint(NamedTuple):
    """Where a gateway reaches a ready replica."""

    address: Address
    limits: Limits
    summary: str = ""
    """What it runs on, and with which fast paths."""
    fallbacks: tuple[str, ...] = ()
    """A sentence for each fast path that failed its check as the replica started."""


@dataclass
class Routing:
    """One model's row of the routing table."""

    spec: ModelSpec
    endpoints: dict[str, Endpoint] = field(default_factory=dict)
    retired: frozenset[str] = frozenset()
    """Replicas that were withdrawn on purpose, so that no request is blamed for their end."""
    start_error: str = ""
    """Set while no replica is ready and the last to try has failed to start. Its first line is the cause,
    and the rest, which only operators may see, is what the rank printed."""


class Cancel(NamedTuple):
    request_id: int


class Taken(NamedTuple):
    """The replica's scheduler has the request, which can from now on be blamed for a crash."""

    request_id: int


class Missing(NamedTuple):
    """The request left out a piece that the replica no longer holds."""

    request_id: int


class Refused(NamedTuple):
    request_id: int
    reason: str


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    preemptions: int = 0
    steps: int = 0
    step_seconds: float = 0


class Heartbeat(NamedTuple):
    load: Load
    phase: Phase
    ticks: int
    """Rises whenever the rank's start makes progress."""


class Place(NamedTuple):
    """Where a rank's process is."""

    node: str
    host: str
    device: str
    pid: int
    born: float
    cores: int
    output_files: tuple[str, ...]
