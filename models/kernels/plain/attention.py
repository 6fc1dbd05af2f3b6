"""Attention over the paged cache, by gathering blocks for PyTorch's fused attention."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.kernels.layout import Paging

# A run's gathered keys stay small enough for the processor's cache, unless one sequence is longer.
RUN_KEYS = 4096


class Run(NamedTuple):
    """Neighbouring sequences that are alike enough to pad into one call."""

    tokens: slice
    blocks: Tensor
    mask: Tensor
    """[sequences, 1, queries, keys]"""


def paged_attention(queries: Tensor, cache: Tensor, paging: Paging, scale: float, window: int | None = None) -> Tensor:
    """[tokens, heads, dim] to [tokens, heads * dim]. With a window, a token sees at most its last so many keys."""
    if window not in paging.memo:
        paging.memo[window] = list(_runs(paging, window, queries.dtype))
    results = [_attend(queries[run.tokens], cache, run, scale) for run in paging.memo[window]]
    return results[0] if len(results) == 1 else torch.cat(results)


def full_attention(qkv: Tensor, is_exact: bool) -> Tensor:
    """Within each image, from [images, patches, 3 * heads, dim] to [images, patches, heads * dim]. Unless `is_exact`,
    an implementation may round float32 to 16 bits."""
    queries, keys, values = qkv.transpose(1, 2).chunk(3, 1)
    return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)


def _attend(queries: Tensor, cache: Tensor, run: Run, scale: float) -> Tensor:
    sequences, _, count, length = run.mask.shape
    dim = queries.shape[-1]
    gathered = cache.index_select(0, run.blocks).to(queries.dtype)
    keys, values = gathered.view(sequences, length, -1, dim).transpose(1, 2).chunk(2, 1)
    if count == 1:
        # The heads that share a key act as that many queries, so the key is read once.
        grouped = queries.view(sequences, keys.shape[1], -1, dim)
        return F.scaled_dot_product_attention(grouped, keys, values, run.mask, scale=scale).reshape(sequences, -1)
    by_head = queries.view(sequences, count, -1, dim).transpose(1, 2)
    result = F.scaled_dot_product_attention(by_head, keys, values, run.mask, scale=scale, enable_gqa=True)
    return result.transpose(1, 2).reshape(sequences * count, -1)


def _runs(paging: Paging, window: int | None, dtype: torch.dtype) -> Iterator[Run]:
    first = paging.first if window is None else paging.first.maximum(paging.end - window)
    token = 0
    for sequences in _alike(paging.counts, paging.lengths):
        count = paging.counts[sequences.start]
        tokens = slice(token, token + count * (sequences.stop - sequences.start))
        token = tokens.stop
        low = int(first[tokens].min()) // BLOCK_SIZE
        high = max(low + 1, blocks_for(max(paging.lengths[sequences])))
        keys = torch.arange(low * BLOCK_SIZE, high * BLOCK_SIZE, device=first.device)
        unseen = (keys < first[tokens, None]) | (keys >= paging.end[tokens, None])
        mask = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)
        yield Run(tokens, paging.tables[sequences, low:high].flatten(), mask.view(-1, 1, count, len(keys)))


def _alike(counts: list[int], lengths: list[int]) -> Iterator[slice]:
    start, longest = 0, 0
    for index, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        longest = max(longest, length)
        fits = longest <= 1.25 * lengths[start] + 64 and longest * (index + 1 - start) <= RUN_KEYS
        if index > start and not (fits and count == counts[start]):
            yield slice(start, index)
            start, longest = index, length
    yield slice(start, len(counts))
