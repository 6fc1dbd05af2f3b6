"""Sizes a replica's limits and KV cache for its device."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.contract.model import CacheSpec, Model
from shardline.models.contract.prompt import Prompt
from shardline.models.errors import SetupError
from shardline.workers.collectives.pipeline import Pipe
from shardline.workers.execution.runner import Runner
from shardline.workers.requests import Request, Sampling
from shardline.workers.scheduling.scheduler import Scheduler
from shardline.workers.settings import EngineSettings, Limits

CPU_CACHE_BYTES = 2 * 2**30
"""Shared among a replica's ranks. Pages are committed only as blocks are first used."""
MEDIA_CACHE_BYTES = 256 * 2**20
GPU_RESERVE_BYTES = 2**30
"""For what the allocator does not see or is yet to be asked for: communicators, kernels, graphs."""


def choose_limits(settings: EngineSettings, config: Any, model: Model, like: Tensor) -> Limits:
    """This rank's limits. The replica takes the fewest blocks that any of its ranks has room for."""
    context = config.text_config.max_position_embeddings
    pieces = model.largest_pieces()
    step_patches = settings.step_patches or (16384 if like.is_cuda else 1024)
    limits = Limits(
        context=min(context, settings.max_context or context),
        batch=settings.max_batch or (256 if like.is_cuda else 128),
        step_tokens=settings.step_tokens or (4096 if like.is_cuda else 512),
        step_patches=step_patches * (settings.tp if settings.encoder_parallel == "data" else 1),
        blocks=0,
        media_rows=max(MEDIA_CACHE_BYTES // (model.media_width * like.itemsize), *(2 * piece.rows for piece in pieces)),
    )
    block_bytes = math.prod(_cache_shape(model.cache_spec, 1)) * like.itemsize
    if settings.cache_tokens:
        blocks = blocks_for(settings.cache_tokens) + 1
    elif like.is_cuda:
        blocks = _spare_gpu_bytes(model, limits, like, settings.gpu_memory_share) // block_bytes
    else:
        blocks = CPU_CACHE_BYTES // settings.ranks // block_bytes
    if blocks < 2:
        raise SetupError("The weights leave no GPU memory for a KV cache; raise the tensor-parallel size.")
    return replace(limits, blocks=blocks)


def allocate_cache(spec: CacheSpec, blocks: int, like: Tensor) -> Tensor:
    """Zeroed, because attention multiplies unwritten slots by zero, and they must not be NaN."""
    shape = _cache_shape(spec, blocks)
    if like.is_cuda:
        return like.new_zeros(shape)
    return torch.from_numpy(np.zeros(math.prod(shape) * like.itemsize, np.uint8)).view(like.dtype).view(shape)


def rehearse(model: Model, limits: Limits, like: Tensor) -> None:
    """Run the step that needs the most memory: every budget spent, and every row sampled in the costliest way."""
    rows = min(limits.batch, limits.step_tokens)
    length = min(limits.step_tokens // rows, limits.context - 1)
    limits = replace(limits, blocks=rows * blocks_for(length + 1) + 1)
    scheduler = Scheduler(limits, prefix_cache=False)
    sampling = Sampling(max_tokens=1, temperature=1, top_k=50, top_p=0.9, repetition_penalty=1.1, logprobs=1)
    for row in range(rows):
        scheduler.add(Request(row, Prompt([0] * length), sampling))
    plan = scheduler.plan()
    assert plan
    for piece in model.largest_pieces():
        copies = max(1, limits.step_patches // piece.cost)
        plan.encode |= {f"{piece.modality}{copy}".encode(): piece for copy in range(copies)}
    Runner(model, allocate_cache(model.cache_spec, limits.blocks, like), limits, Pipe()).launch(plan)()


def _spare_gpu_bytes(model: Model, limits: Limits, like: Tensor, share: float) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    rehearse(model, limits, like)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    working = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    free, total = torch.cuda.mem_get_info()
    media = limits.media_rows * model.media_width * like.itemsize
    return int(free - total * (1 - share)) - working - media - GPU_RESERVE_BYTES


def _cache_shape(spec: CacheSpec, blocks: int) -> tuple[int, ...]:
    return spec.layers, blocks, BLOCK_SIZE, 2 * spec.kv_heads, spec.head_dim
