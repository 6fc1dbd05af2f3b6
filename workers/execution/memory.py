"""Sizes a replica's limits and KV cache for its device."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.contract.model import CacheSpec, Model
from shardline.models.contract.prompt import Prompt
from shardline.models.errors import SetupError
from shardline.workers.collectives.pipeline import Pipe
from shardline.workers.collectives.team import Team
from shardline.workers.execution.runner import Runner
from shardline.workers.requests import Request, Sampling
from shardline.workers.scheduling.plan import Plan
from shardline.workers.scheduling.scheduler import Scheduler
from shardline.workers.settings import EngineSettings, Limits

CPU_CACHE_BYTES = 2 * 2**30
"""Shared among a replica's ranks. Pages are committed only as blocks are first used."""
GPU_RESERVE_BYTES = 2**30
"""For what the allocator does not see or is yet to be asked for: communicators, kernels, graphs."""


def choose_limits(settings: EngineSettings, model: Model, like: Tensor, cached: torch.dtype, team: Team) -> Limits:
    """The replica's limits, with the fewest blocks that any of its ranks has room for. Every rank calls this at once.

    On a GPU this also compiles the kernels.
    """
    context = model.config.text_config.max_position_embeddings
    pieces = model.largest_pieces()
    step_patches = settings.step_patches or (16384 if like.is_cuda else 1024)
    limits = Limits(
        context=min(context, settings.max_context or context),
        batch=settings.max_batch or (256 if like.is_cuda else 128),
        step_tokens=settings.step_tokens or (4096 if like.is_cuda else 512),
        step_patches=step_patches * (settings.tp if settings.encoder_parallel == "data" else 1),
        blocks=0,
        media_rows=max(
            settings.media_cache_bytes // (model.media_width * like.itemsize), *(2 * piece.rows for piece in pieces)
        ),
    )
    block_bytes = math.prod(_cache_shape(model.cache_spec, 1)) * cached.itemsize
    if like.is_cuda:
        spare = _spare_gpu_bytes(model, limits, like, settings.gpu_memory_share, team)
    else:
        spare = CPU_CACHE_BYTES // settings.ranks
    blocks = blocks_for(settings.cache_tokens) + 1 if settings.cache_tokens else spare // block_bytes
    blocks = min(team.exchange(blocks))
    if blocks < 2:
        raise SetupError("The weights leave no GPU memory for a KV cache; raise the tensor-parallel size.")
    if like.is_cuda:
        left = spare - blocks * block_bytes + _unshared_gpu_bytes(like, settings.gpu_memory_share, team)
        limits = replace(limits, adapter_values=max(0, min(team.exchange(left))) // like.itemsize)
    return replace(limits, blocks=blocks)


def allocate_cache(spec: CacheSpec, blocks: int, like: Tensor) -> Tensor:
    """Zeroed, because attention multiplies unwritten slots by zero, and they must not be NaN."""
    shape = _cache_shape(spec, blocks)
    if like.is_cuda:
        return like.new_zeros(shape)
    return torch.from_numpy(np.zeros(math.prod(shape) * like.itemsize, np.uint8)).view(like.dtype).view(shape)


def rehearse(model: Model, limits: Limits, like: Tensor) -> int:
    """Run the step that needs the most memory, and the small ones that use other kernels. Returns the bytes of the
    KV cache that they ran on."""
    most_rows = min(limits.batch, limits.step_tokens)
    longest = min(limits.step_tokens // most_rows, limits.context - 1)
    limits = replace(limits, blocks=most_rows * blocks_for(longest + 1) + 1)
    cache = allocate_cache(model.cache_spec, limits.blocks, like)
    runner = Runner(model, like, cache, limits, Pipe())
    costliest = Sampling(max_tokens=1, temperature=1, top_k=50, top_p=0.9, repetition_penalty=1.1, logprobs=1)

    def plan_of(rows: int, length: int) -> Plan:
        scheduler = Scheduler(limits, prefix_cache=False)
        for row in range(rows):
            # Tagged tokens may take a costlier path, such as a second set of experts.
            scheduler.add(Request(row, Prompt([0] * length, tags=np.ones(length, np.int64)), costliest))
        plan = scheduler.plan()
        assert plan
        return plan

    plan = plan_of(most_rows, longest)
    for piece in model.largest_pieces():
        copies = max(1, limits.step_patches // piece.cost)
        plan.encode |= {f"{piece.modality}{copy}".encode(): piece for copy in range(copies)}
    runner.launch(plan)()
    # A tower uses other kernels for one piece than for many, and a GPU loads each at its first use.
    plan = plan_of(1, min(2, limits.context - 1))
    plan.encode = {piece.modality.encode(): piece for piece in model.largest_pieces()}
    for small in (plan, plan_of(most_rows, 1), plan_of(1, 1)):
        runner.launch(small)()
    return cache.nbytes


def _spare_gpu_bytes(model: Model, limits: Limits, like: Tensor, share: float, team: Team) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    rehearsal_cache = rehearse(model, limits, like)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    working = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved() - rehearsal_cache
    needed = max(0, working) + limits.media_rows * model.media_width * like.itemsize + GPU_RESERVE_BYTES
    # Free memory is read only once every rank on this card has loaded its weights and cleared up its rehearsal.
    card = str(torch.cuda.get_device_properties(like.device).uuid)
    sharers = [need for other, need in team.exchange((card, needed)) if other == card]
    free, total = torch.cuda.mem_get_info()
    return (int(free - total * (1 - share)) - sum(sharers)) // len(sharers)


def _unshared_gpu_bytes(like: Tensor, share: float, team: Team) -> int:
    """This rank's part of what `share` leaves of its card."""
    card = torch.cuda.get_device_properties(like.device)
    return int(card.total_memory * (1 - share)) // team.exchange(str(card.uuid)).count(str(card.uuid))


def _cache_shape(spec: CacheSpec, blocks: int) -> tuple[int, ...]:
    return spec.layers, blocks, BLOCK_SIZE, 2 * spec.kv_heads, spec.head_dim
