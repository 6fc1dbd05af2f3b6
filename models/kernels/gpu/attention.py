"""Attention over the paged cache, with an online softmax. Sequences with one query split their keys among programs."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.models.contract.blocks import BLOCK_SIZE
from shardline.models.kernels.gpu.launch import dense_rows, power_of_two, tiles
from shardline.models.kernels.layout import Paging

DECODE_PROGRAMS = 1024
"""Keys are split until there are about this many programs, several for each multiprocessor."""
MOST_SPLITS = 32
PROMPT_ROWS = {128: 128, 256: 32}
"""The rows in a tile of a prompt, for the head sizes at which 64 would take too many registers or too much memory."""
NO_WINDOW = 2**30
PAGE = tl.constexpr(BLOCK_SIZE)
# Below any score, yet finite, so that a row that has seen no key subtracts it without making a NaN.
LOWEST = tl.constexpr(-1e30)


def paged_attention(queries: Tensor, cache: Tensor, paging: Paging, scale: float, window: int | None = None) -> Tensor:
    queries = dense_rows(queries)
    tokens, heads, dim = queries.shape
    kv_heads = cache.shape[2] // 2
    group, padded_dim = heads // kv_heads, max(16, power_of_two(dim))
    exact = queries.dtype == torch.float32
    out = queries.new_empty(tokens, heads * dim)

    def launch(sequences: range, parts: int, rows: int, into: Tensor, log_totals: Tensor | None = None) -> None:
        keys, warps, stages = _tiling(rows, padded_dim, exact)
        _attend[kv_heads, parts, len(sequences)](
            queries, cache, into, log_totals, paging.tables, paging.starts, paging.first, paging.end,
            *queries.stride()[:2], *cache.stride()[:3], *paging.tables.stride(),
            sequences.start, scale * math.log2(math.e), NO_WINDOW if window is None else window,
            GROUP=group, DIM=dim, PADDED_DIM=padded_dim, ROWS=rows, KEYS=keys, num_warps=warps, num_stages=stages,
        )  # fmt: skip

    if singles := paging.counts.count(1):
        rows = max(16, power_of_two(group))
        # The lengths play no part in this choice, since a graph replays it for any lengths.
        splits = min(MOST_SPLITS, DECODE_PROGRAMS // (singles * kv_heads))
        if splits > 1:
            partial = queries.new_empty(singles * heads, splits, dim, dtype=torch.float32)
            log_totals = partial.new_empty(singles * heads, splits)
            launch(range(singles), splits, rows, partial, log_totals)
            _merge[(singles * heads,)](
                partial, log_totals, out, splits, DIM=dim, PADDED_DIM=padded_dim, SPLITS=MOST_SPLITS
            )
        else:
            launch(range(singles), 1, rows, out)
    if singles < len(paging.counts):
        rows = 16 if exact else PROMPT_ROWS.get(padded_dim, 64)
        launch(range(singles, len(paging.counts)), tiles(max(paging.counts) * group, rows), rows, out)
    return out


def _tiling(rows: int, padded_dim: int, exact: bool) -> tuple[int, int, int]:
    """Choose the keys in a tile, the warps of a program and the stages of its loop.

    A program must fit its registers, and the 99 KiB of shared memory that every supported card gives it.
    """
    if exact:
        return 16, 4, 1
    has_many_sums = rows * padded_dim >= 8192
    keys = 32 if has_many_sums or padded_dim > 128 else 64
    # Reading the block table takes every other stage, so five keep two tiles of keys on their way.
    return keys, 8 if has_many_sums else 4, 5


@triton.jit(
    do_not_specialize=["tables", "starts", "firsts", "ends", "table_stride", "entry_stride", "first_sequence", "window"]
)
def _attend(
    queries, cache, out, log_totals, tables, starts, firsts, ends,
    token_stride, head_stride, block_stride, slot_stride, kv_stride, table_stride, entry_stride,
    first_sequence, scale, window,
    GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program has one KV head of one sequence, and a row for each pair of a token and a query head that shares it.

    Its part is a tile of those rows, or with `log_totals` a share of the keys.
    """
    kv_head, part, sequence = tl.program_id(0), tl.program_id(1), first_sequence + tl.program_id(2)
    kv_heads, parts = tl.num_programs(0), tl.num_programs(1)
    start, stop = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    row = tl.arange(0, ROWS)
    if log_totals is None:
        row += (parts - 1 - part) * ROWS  # The last tiles see the most keys, so they start first.
    token, head = start + row // GROUP, kv_head * GROUP + row % GROUP
    is_row = token < stop
    end = tl.load(ends + token, is_row, 0).to(tl.int32)
    first = tl.maximum(tl.load(firsts + token, is_row, 0).to(tl.int32), end - window)
    high = tl.max(end)
    low = tl.min(tl.where(first < end, first, high)) // PAGE * PAGE
    if log_totals is not None:
        share = tl.cdiv(high - low, parts * KEYS) * KEYS
        low += part * share
        high = tl.minimum(high, low + share)

    channel = tl.arange(0, PADDED_DIM)[None, :]
    is_query = is_row[:, None] & (channel < DIM)
    q = tl.load(queries + (token * token_stride + head * head_stride)[:, None] + channel, is_query, 0.0)
    table = tables + sequence.to(tl.int64) * table_stride
    best = tl.full([ROWS], LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for at in range(low, high, KEYS):
        key = at + tl.arange(0, KEYS)
        block = tl.load(table + key // PAGE * entry_stride, key < high, 0).to(tl.int64)
        place = cache + (block * block_stride + key % PAGE * slot_stride + kv_head * kv_stride)[:, None] + channel
        is_key = (key < high)[:, None] & (channel < DIM)
        k = tl.load(place, is_key, 0.0)
        v = tl.load(place + kv_heads * kv_stride, is_key, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where((key[None, :] >= first[:, None]) & (key[None, :] < end[:, None]), scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")
        best = new_best

    total = tl.where(total > 0, total, 1.0)
    index = token * (kv_heads * GROUP) + head
    if log_totals is not None:
        index = index * parts + part
        tl.store(log_totals + index, best + tl.log2(total), is_row)
    tl.store(out + index[:, None] * DIM + channel, result / total[:, None], is_query)


@triton.jit(do_not_specialize=["splits"])
def _merge(partial, log_totals, out, splits, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, SPLITS: tl.constexpr):
    row, split, channel = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, PADDED_DIM)
    index = row * splits + split
    logs = tl.load(log_totals + index, split < splits, float("-inf"))
    parts = tl.load(partial + index[:, None] * DIM + channel, (split < splits)[:, None] & (channel < DIM), 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + row * DIM + channel, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), channel < DIM)
