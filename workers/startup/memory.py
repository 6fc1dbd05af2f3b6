"""Sizes a replica's limits and KV cache for its device."""

from dataclasses import replace

import torch
from torch import Tensor

from shardline.models.contract.blocks import blocks_for
from shardline.models.contract.model import Model
from shardline.models.errors import SetupError
from shardline.workers.collectives.team import Team
from shardline.workers.execution.cache import block_bytes
from shardline.workers.settings import EngineSettings, Limits
from shardline.workers.startup.rehearsal import Rehearsal

CPU_CACHE_BYTES = 2 * 2**30
"""Shared among a replica's ranks. Pages are committed only as blocks are first used."""
GPU_RESERVE_BYTES = 2**30
"""For what the allocator does not see or is yet to be asked for: communicators, kernels, graphs."""


def choose_limits(settings: EngineSettings, model: Model, like: Tensor) -> Limits:
    """Return the replica's limits, from its settings and the device's defaults, as yet without a KV cache."""
    context = model.config.text_config.max_position_embeddings
    pieces = model.largest_pieces()
    step_patches = settings.step_patches or (16384 if like.is_cuda else 1024)
    return Limits(
        context=min(context, settings.max_context or context),
        batch=settings.max_batch or (256 if like.is_cuda else 128),
        step_tokens=settings.step_tokens or (4096 if like.is_cuda else 512),
        step_patches=step_patches * (settings.tp if settings.encoder_parallel == "data" else 1),
        blocks=0,
        media_rows=max(
            settings.media_cache_bytes // (model.media_width * like.itemsize), *(2 * piece.rows for piece in pieces)
        ),
    )


def size_cache(
    settings: EngineSettings,
    model: Model,
    like: Tensor,
    cached: torch.dtype,
    limits: Limits,
    rehearsal: Rehearsal,
    team: Team,
) -> Limits:
    """Add to the limits the fewest blocks that any rank has room for. Every rank calls this at once."""
    block = block_bytes(model.cache_spec, cached)
    if like.is_cuda:
        media_bytes = limits.media_rows * model.media_width * like.itemsize
        spare = _spare_gpu_bytes(rehearsal, media_bytes, like.device, settings.gpu_memory_share, team)
    else:
        spare = CPU_CACHE_BYTES // settings.ranks
    blocks = blocks_for(settings.cache_tokens) + 1 if settings.cache_tokens else spare // block
    blocks = min(team.exchange(blocks))
    if blocks < 2:
        raise SetupError("The weights leave no GPU memory for a KV cache; raise the tensor-parallel size.")
    if like.is_cuda:
        left = spare - blocks * block + _unshared_gpu_bytes(like, settings.gpu_memory_share, team)
        limits = replace(limits, adapter_values=max(0, min(team.exchange(left))) // like.itemsize)
    return replace(limits, blocks=blocks)


def _spare_gpu_bytes(rehearsal: Rehearsal, media_bytes: int, device: torch.device, share: float, team: Team) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    rehearsal_cache = rehearsal.run_largest_step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    working = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved() - rehearsal_cache
    needed = max(0, working) + media_bytes + GPU_RESERVE_BYTES
    # Free memory is read only once every rank on this card has loaded its weights and cleared up its rehearsal.
    card = str(torch.cuda.get_device_properties(device).uuid)
    sharers = [need for other, need in team.exchange((card, needed)) if other == card]
    free, total = torch.cuda.mem_get_info()
    return (int(free - total * (1 - share)) - sum(sharers)) // len(sharers)


def _unshared_gpu_bytes(like: Tensor, share: float, team: Team) -> int:
    """This rank's part of what `share` leaves of its card."""
    card = torch.cuda.get_device_properties(like.device)
    return int(card.total_memory * (1 - share)) // team.exchange(str(card.uuid)).count(str(card.uuid))
