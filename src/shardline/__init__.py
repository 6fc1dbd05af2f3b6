"""Shardline: a tensor-parallel serving cluster for multimodal models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardline.cluster.client import AsyncClient, Client, ShardlineError
    from shardline.cluster.embedded import Cluster

__all__ = ["AsyncClient", "Client", "Cluster", "ShardlineError"]


def __getattr__(name: str) -> Any:
    # Imported on demand: a client needs neither torch nor Ray, and the engine needs no gRPC.
    if name not in __all__:
        raise AttributeError(f"module 'shardline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardline.cluster.{'embedded' if name == 'Cluster' else 'client'}"), name)
