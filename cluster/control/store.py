"""What outlives the controller's process: the declarations and the ready replicas, kept in Ray's key-value store."""

import pickle
from dataclasses import dataclass, field

from ray.experimental import internal_kv

from shardline.cluster.config import ModelSpec
from shardline.cluster.control.replica import Replica

KEY = b"shardline/state"


@dataclass
class SavedModel:
    id: str
    spec: ModelSpec
    proven: ModelSpec | None
    restarts: int
    replicas: list[Replica]


@dataclass
class State:
    models: list[SavedModel] = field(default_factory=list)
    configured: dict[str, ModelSpec] = field(default_factory=dict)
    """The models in the config that a gateway last applied."""
    is_new: bool = True
    """Whether no gateway has yet declared anything to this Ray cluster."""


def save(state: State) -> None:
    internal_kv._internal_kv_put(KEY, pickle.dumps(state))


def restore() -> State:
    data = internal_kv._internal_kv_get(KEY)
    return pickle.loads(data) if data else State()
