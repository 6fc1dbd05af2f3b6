"""What each way of splitting a model would need of a GPU, from its config alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from shardline.models.contract.model import Model
from shardline.models.errors import SetupError
from shardline.models.loading.shapes import outline
from shardline.workers.settings import EngineSettings

WORKING_BYTES = 3 * 2**30
"""An allowance for activations, encoded media and graphs. A replica measures the real figure as it starts."""
GPUS_PER_NODE = 8
ENOUGH_TOKENS = 65536
"""A KV cache that holds a useful batch."""


class Shape(NamedTuple):
    tp: int
    pp: int
    replicas: int
    weight_bytes: int
    """On the fullest rank, in 16 bits."""
    cache_bytes: int
    cache_tokens: int


def workable_shapes(folder: Path, gpus: int, gpu_bytes: float) -> Iterator[Shape]:
    outline(folder, 1, 1)  # A model that cannot be read is an error, whereas a shape that it cannot take is not.
    usable = gpu_bytes * EngineSettings.gpu_memory_share - WORKING_BYTES
    for tp in range(1, min(gpus, GPUS_PER_NODE) + 1):
        for pp in range(1, min(gpus // tp, 8) + 1):
            try:
                # The first rank gets any odd unit, and the last any remainder.
                shards = [shard for rank in {0, tp - 1} for shard in outline(folder, tp, pp, rank=rank)]
            except SetupError:
                continue
            weights = [sum(parameter.nbytes for parameter in shard.parameters()) for shard in shards]
            tokens = min(int(usable - size) // _token_bytes(shard) for shard, size in zip(shards, weights, strict=True))
            if tokens > 0:
                yield Shape(tp, pp, gpus // (tp * pp), max(weights), tokens * max(map(_token_bytes, shards)), tokens)


def recommend(shapes: list[Shape]) -> Shape:
    """The fewest GPUs to a replica that leave a useful cache, since replicas scale better than ranks do."""
    if roomy := [shape for shape in shapes if shape.cache_tokens >= ENOUGH_TOKENS]:
        return min(roomy, key=lambda shape: (-shape.replicas, shape.pp, -shape.tp))
    return max(shapes, key=lambda shape: shape.cache_tokens)


def _token_bytes(shard: Model) -> int:
    spec = shard.cache_spec
    return max(1, spec.layers * 2 * spec.kv_heads * spec.head_dim * 2)
