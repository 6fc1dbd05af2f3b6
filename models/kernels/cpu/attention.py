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
    integers,
    kernel,
    thread_count,
    thread_index,
)
from shardline.models.kernels.cpu.lanes import LANES, load, multiply_add, splat, store, total
from shardline.models.kernels.layout import Paging
from shardline.models.kernels.plain import attention as plain

NO_WINDOW = 2**40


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


@kernel
def _attend(arguments: Any) -> None:
    queries, cache, tables, firsts, ends, results, tokens, heads, kv_heads, dim, table_width, window, scale = carray(
        arguments, 13
    )
    group, slot_width = heads // kv_heads, 2 * kv_heads * dim
    # Each thread takes neighbouring heads, which share keys: of one token if there are few, else of whole tokens.
    parts = thread_count() if tokens < 2 * thread_count() else 1
    for task in range(thread_index(), tokens * parts, thread_count()):
        token, part = divmod(task, parts)
        end = integers(ends)[token]
        first = max(integers(firsts)[token], end - window)
        table, length = integers(tables + 8 * token * table_width), max(0, end - first)
        places, weights = np.empty(length, np.int64), np.empty(length, np.float32)
        for key in range(length):
            block, offset = divmod(first + key, BLOCK_SIZE)
            places[key] = (table[block] * BLOCK_SIZE + offset) * slot_width
        for head in range(heads * part // parts, heads * (part + 1) // parts):
            query, result = (
                floats(queries + 4 * (token * heads + head) * dim),
                floats(results + 4 * (token * heads + head) * dim),
            )
            keys, values = (
                floats(cache + 4 * (head // group) * dim),
                floats(cache + 4 * (kv_heads + head // group) * dim),
            )
            highest = np.float32(-np.inf)
            for key in range(length):
                dot = splat(0)
                for at in range(0, dim, LANES):
                    dot = multiply_add(load(query, at), load(keys, places[key] + at), dot)
                weights[key] = total(dot) * from_bits(scale)
                highest = max(highest, weights[key])
            mass = np.float32(0)
            for key in range(length):
                weights[key] = exp(weights[key] - highest)
                mass += weights[key]
            for at in range(0, dim, LANES):
                # Two sums, so that one addition need not wait for the last.
                even = odd = splat(0)
                for key in range(0, length - 1, 2):
                    even = multiply_add(splat(weights[key]), load(values, places[key] + at), even)
                    odd = multiply_add(splat(weights[key + 1]), load(values, places[key + 1] + at), odd)
                if length % 2:
                    even = multiply_add(splat(weights[-1]), load(values, places[-1] + at), even)
                share = splat(1 / mass if length else 0)
                store(result, at, multiply_add(even, share, multiply_add(odd, share, splat(0))))
