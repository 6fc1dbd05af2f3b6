"""What an operator declares: the models, and how the gateway listens."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args, get_origin

from shardline.cluster.media.limits import MediaLimits
from shardline.models.adapters.files import read_files
from shardline.models.contract.prompt import Adapter
from shardline.models.errors import SetupError
from shardline.workers.settings import EngineSettings

COUNTS = "tp pp max_context max_batch step_tokens step_patches cache_tokens max_replicas cores_per_rank max_requests"


@dataclass(frozen=True, kw_only=True)
class ModelSpec(EngineSettings):
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}

    name: str = ""
    """What requests call it. Empty means `model`, as it was written."""
    replicas: int = 1
    """With `max_replicas`, the fewest, which may be 0."""
    max_replicas: int | None = None
    """Turns autoscaling on."""
    requests_per_replica: int = 32
    """The load that autoscaling aims for."""
    scale_down_seconds: float = 300
    """How long the load must stay low before a replica goes."""
    start_stall_seconds: int = 300
    """A start is given up once none of its ranks has made progress for this long."""
    max_requests: int = 2048
    """The most requests, running or waiting, that one gateway holds for the model."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    cores_per_rank: int | None = None
    """Cores that each CPU rank reserves. Without it, ranks share their node's cores."""
    lora: dict[str, str] = field(default_factory=dict)
    """The folders of LoRA adapters, by the names that requests call them."""
    lora_digests: dict[str, str] = field(default_factory=dict)
    """What each adapter's files held when it was declared. `anchored` fills in those that are missing."""

    def __post_init__(self) -> None:
        for key in [*COUNTS.split(), "requests_per_replica", "start_stall_seconds"]:
            if (value := getattr(self, key)) is not None and value < 1:
                raise SetupError(f"{key} must be at least 1, not {value}.")
        if self.replicas < (0 if self.max_replicas else 1):
            raise SetupError(f"replicas must be at least 1, or 0 with max_replicas, not {self.replicas}.")
        if self.max_replicas and self.max_replicas < self.replicas:
            raise SetupError(f"max_replicas ({self.max_replicas}) must not be less than replicas ({self.replicas}).")
        if not 0 < self.gpu_memory_share <= 1:
            raise SetupError(f"gpu_memory_share must be above 0 and at most 1, not {self.gpu_memory_share}.")
        if not 0 <= self.stream_seconds <= 1:
            raise SetupError(f"stream_seconds must be from 0 to 1, not {self.stream_seconds}.")
        for each in fields(self):
            if get_origin(each.type) is Literal and getattr(self, each.name) not in get_args(each.type):
                raise SetupError(f"{each.name} must be one of {', '.join(get_args(each.type))}.")
        if not self.name:
            object.__setattr__(self, "name", self.model)
        if not all(self.lora) or self.name in self.lora:
            raise SetupError(f"Each adapter of {self.name!r} needs a name of its own.")

    @property
    def names(self) -> list[str]:
        """All that a request may call it."""
        return [self.name, *self.lora]

    def adapter(self, name: str) -> Adapter | None:
        return Adapter(self.lora[name], self.lora_digests.get(name, "")) if name in self.lora else None

    def with_adapter(self, name: str, adapter: Adapter | None) -> "ModelSpec":
        """With that adapter added or replaced, or with None removed."""
        lora, digests = dict(self.lora), dict(self.lora_digests)
        if adapter:
            lora[name], digests[name] = adapter.folder, adapter.digest
        else:
            lora.pop(name, None)
            digests.pop(name, None)
        return replace(self, lora=lora, lora_digests=digests)

    def with_adapters_of(self, other: "ModelSpec") -> "ModelSpec":
        return replace(self, lora=other.lora, lora_digests=other.lora_digests)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Replicas of equal shape can stand in for each other; any other change needs new ones."""
        return (*(getattr(self, each.name) for each in fields(EngineSettings)), self.device, self.cores_per_rank)

    def anchored(self, base: Path = Path()) -> "ModelSpec":
        """With relative folders made absolute, since workers run in other directories, and with adapters' digests."""
        folder = base / Path(self.model).expanduser()
        lora = {name: str((base / Path(path).expanduser()).resolve()) for name, path in self.lora.items()}
        digests = {name: self.lora_digests.get(name) or read_files(path)[2] for name, path in lora.items()}
        model = str(folder.resolve()) if folder.is_dir() else self.model
        return replace(self, model=model, lora=lora, lora_digests=digests)


@dataclass(frozen=True, kw_only=True)
class RequestLimits:
    request_bytes: int = 256 * 2**20
    """The largest request message, and the most that a request's URLs bring in."""
    held_bytes: int = 4 * 2**30
    """The most that a gateway holds for all its requests: their messages, fetched files and processed media."""
    items: int = 64
    """The most images, sounds and videos in a request."""
    request_fields: int = 2**17
    """The most fields or JSON values in a request, however nested. Each takes far more memory than its bytes."""
    key_requests: int | None = None
    """The most requests that one API key has in a gateway at once, over all models."""
    key_tokens_per_minute: int | None = None
    """The most tokens of prompts and answers that one API key uses through a gateway."""
    unread_seconds: float = 60
    """A stream is ended once its client has taken nothing for this long."""
    stop_strings: int = 16
    stop_string_length: int = 256
    decoders: int | None = None
    """The most files that are decoded at once. The default is half the cores, from 2 to 16."""
    decode_seconds: int = 120
    decode_bytes: int = 8 * 2**30
    """The most memory that decoding one file may take."""
    media_cache_bytes: int = 512 * 2**20
    """Processed media that the gateway keeps."""


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}

    models: tuple[ModelSpec, ...] = ()
    limits: RequestLimits = field(default_factory=RequestLimits)
    media: MediaLimits = field(default_factory=MediaLimits)

    def __post_init__(self) -> None:
        for key, value in (vars(self.limits) | vars(self.media)).items():
            if isinstance(value, int | float) and value < 0:
                raise SetupError(f"{key} must be at least 0, not {value}.")
        for key in ("request_fields", "key_requests", "key_tokens_per_minute", "unread_seconds"):
            if getattr(self.limits, key) == 0:
                raise SetupError(f"{key} must be above 0.")
        if self.limits.held_bytes < 2 * self.limits.request_bytes:
            raise SetupError(f"held_bytes ({self.limits.held_bytes}) must be at least twice request_bytes.")
        names = [name for spec in self.models for name in spec.names]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise SetupError(f"Two models are named {repeated.pop()!r}; give each its own name.")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 50051
    http_port: int | None = None
    ray_address: str | None = None
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    no_auth: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    drain_seconds: float = 30
