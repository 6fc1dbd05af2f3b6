"""What the controller, the gateways and the replicas tell each other."""

from dataclasses import dataclass, field
from typing import NamedTuple

from shardline.cluster.config import ModelSpec
from shardline.workers.collectives.wire import Address
from shardline.workers.settings import Limits
from shardline.workers.startup.progress import Phase

DOWNLOAD_LOGGER = "shardline.cluster.control.downloads"


class Endpoint(NamedTuple):
    """Where a gateway reaches a ready replica."""

    address: Address
    limits: Limits
    version: str = ""
    summary: str = ""
    """What it runs on, and with which fast paths."""
    fallbacks: tuple[str, ...] = ()
    """A sentence for each fast path that failed its check as the replica started."""


class Serving(NamedTuple):
    """One version of one model, which a request stays with from its first token to its last."""

    deployment: str
    version: str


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
    deployment: str = ""
    """Tells the model from an earlier or later one of the same name."""
    version: str = ""
    """The version that new requests get. It becomes the declared one when a replica of that is ready."""
    is_starting: bool = False
    """Whether some replica is on its way, and none has failed to start."""

    @property
    def serving(self) -> Serving:
        return Serving(self.deployment, self.version)


class Entry(NamedTuple):
    """A line of the controller's log."""

    number: int
    logger: str
    level: int
    text: str
    is_failed_start: bool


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
    downloaded: tuple[int, int]


class Place(NamedTuple):
    """Where a rank's process is."""

    node: str
    host: str
    device: str
    pid: int
    born: float
    cores: int
    output_files: tuple[str, ...]
