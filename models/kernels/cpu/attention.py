"""Attention for single tokens that reads the cache where it lies."""

from typing import Any

import numpy as np
from numba import carray
from torch import Tensor

from shardline.models.contract.blocks import BLOCK_SIZE
from shardline.models.kernels.cpu.jit import (
    as_bits,
    exp,
    floats,
    from_bits,
    inlined,
    integers,
    kernel,
    thread_count,
    thread_index,
)
from shardline.models.kernels.cpu.lanes import LANES, load, multiply_add, prefetch, splat, store, total
from shardline.models.kernels.layout import Paging
from shardline.models.kernels.plain import attention as plain

NO_WINDOW = 2**40
AHEAD = 8
"""How many keys early a key is fetched. The processor does not foresee these jumps by itself."""


def paged_attention(queries: Tensor, cache: Tensor, paging: Paging, scale: float, window: int | None = None) -> Tensor:
    tokens, heads, dim = queries.shape
    if "singles" not in paging.memo:
        paging.memo["singles"] = _split(paging)
    singles, rest = paging.memo["singles"]
    if not singles or dim % LANES:
        return plain.paged_attention(queries, cache, paging, scale, window)
    queries, result, tables = queries.contiguous(), queries.new_empty(tokens, heads * dim), paging.tables
    pointers = queries.data_ptr(), cache.data_ptr(), tables.data_ptr(), paging.first.data_ptr(), paging.end.data_ptr()
    sizes = singles, heads, cache.shape[2] // 2, dim, tables.stride(0), window or NO_WINDOW
    _attend(True, *pointers, result.data_ptr(), *sizes, as_bits(scale))
    if rest:
        # Longer chunks are matrix products, which PyTorch does better.
        result[singles:] = plain.paged_attention(queries[singles:], cache, rest, scale, window)
    return result


def _split(paging: Paging) -> tuple[int, Paging | None]:
    """How many sequences have one token, and the others."""
    singles = next((index for index, count in enumerate(paging.counts) if count > 1), len(paging.counts))
    if singles == len(paging.counts):
        return singles, None
    tables, starts, first, end = (each[singles:] for each in (paging.tables, paging.starts, paging.first, paging.end))
    return singles, Paging(
        paging.slots, tables, starts - singles, first, end, paging.counts[singles:], paging.lengths[singles:]
    )


@inlined
def _scores(queries: Any, keys: Any, slots: Any, columns: Any, dim: int) -> Any:
    """Keys are the outer loop, here and in `_mix`, so that the cache is read in the order in which it lies."""
    scores = np.empty((len(columns), len(slots)), np.float32)
    for key in range(len(slots)):
        ahead = slots[min(key + AHEAD, len(slots) - 1)] - slots[key]
        for head in range(len(columns)):
            dot, place = splat(0), slots[key] + columns[head]
            for at in range(0, dim, LANES):
                prefetch(keys, place + at + ahead)
                dot = multiply_add(load(queries, head * dim + at), load(keys, place + at), dot)
            scores[head, key] = total(dot)
    return scores


@inlined
def _softmax(scores: Any, scale: Any) -> None:
    for head in range(scores.shape[0]):
        highest, mass = np.float32(-np.inf), np.float32(0)
        for key in range(scores.shape[1]):
            highest = max(highest, scores[head, key])
        for key in range(scores.shape[1]):
            scores[head, key] = exp((scores[head, key] - highest) * scale)
            mass += scores[head, key]
        for key in range(scores.shape[1]):
            scores[head, key] /= mass


@inlined
def _mix(results: Any, weights: Any, values: Any, slots: Any, columns: Any, dim: int) -> None:
    for at in range(len(columns) * dim):
        results[at] = 0
    for key in range(len(slots)):
        ahead = slots[min(key + AHEAD, len(slots) - 1)] - slots[key]
        for head in range(len(columns)):
            weight, place = splat(weights[head, key]), slots[key] + columns[head]
            for at in range(0, dim, LANES):
                prefetch(values, place + at + ahead)
                sum_so_far = load(results, head * dim + at)
                store(results, head * dim + at, multiply_add(weight, load(values, place + at), sum_so_far))


@kernel
def _attend(arguments: Any) -> None:
    queries, cache, tables, firsts, ends, results = carray(arguments, 13)[:6]
    tokens, heads, kv_heads, dim, table_width, window, scale = carray(arguments, 13)[6:]
    # With few tokens, threads divide each one's heads.
    parts = min(heads, thread_count()) if tokens < 2 * thread_count() else 1
    for task in range(thread_index(), tokens * parts, thread_count()):
        token, part = divmod(task, parts)
        own = np.arange(heads * part // parts, heads * (part + 1) // parts)
        end = integers(ends)[token]
        first = min(end, max(integers(firsts)[token], end - window))
        table = integers(tables + 8 * token * table_width)
        slots = np.empty(end - first, np.int64)
        for key in range(first, end):
            slots[key - first] = (table[key // BLOCK_SIZE] * BLOCK_SIZE + key % BLOCK_SIZE) * 2 * kv_heads * dim
        start, columns = 4 * (token * heads + own[0]) * dim, own // (heads // kv_heads) * dim
        weights = _scores(floats(queries + start), floats(cache), slots, columns, dim)
        _softmax(weights, from_bits(scale))
        _mix(floats(results + start), weights, floats(cache + 4 * kv_heads * dim), slots, columns, dim)
