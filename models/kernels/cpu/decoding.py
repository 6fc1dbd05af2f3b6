"""Attention for single tokens, which reads the cache where it lies."""

from typing import Any

import numpy as np
from numba import carray

from shardline.models.contract.blocks import BLOCK_SIZE
from shardline.models.kernels.cpu.jit import (
    exp,
    floats,
    from_bits,
    inlined,
    integers,
    kernel,
    thread_count,
    thread_index,
)
from shardline.models.kernels.cpu.lanes import LANES, larger, largest, load, multiply_add, prefetch, splat, store, total

AHEAD = 8
"""How many keys early a key is fetched. The processor does not foresee these jumps by itself."""


@inlined
def slot_of(table: Any, position: int) -> Any:
    return table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE


@inlined
def softmax(scores: Any, count: int, scale: Any) -> None:
    highest, mass, whole = np.float32(-np.inf), np.float32(0), count - count % LANES
    if whole:
        highests = load(scores, 0)
        for key in range(LANES, whole, LANES):
            highests = larger(highests, load(scores, key))
        highest = largest(highests)
    for key in range(whole, count):
        highest = max(highest, scores[key])
    for key in range(count):
        scores[key] = exp((scores[key] - highest) * scale)
        mass += scores[key]
    for key in range(count):
        scores[key] /= mass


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
def attend_singly(arguments: Any) -> None:
    queries, cache, results, tables, firsts, ends, heads, kv_heads, dim, table_width = carray(arguments, 13)[:10]
    window, scale, tokens = carray(arguments, 13)[10:]
    # With few tokens, threads divide each one's heads.
    parts = min(heads, thread_count()) if tokens < 2 * thread_count() else 1
    for task in range(thread_index(), tokens * parts, thread_count()):
        token, part = divmod(task, parts)
        own = np.arange(heads * part // parts, heads * (part + 1) // parts)
        end = integers(ends)[token]
        first = min(end, max(integers(firsts)[token], end - window))
        slots, table = np.empty(end - first, np.int64), integers(tables + 8 * token * table_width)
        for key in range(first, end):
            slots[key - first] = slot_of(table, key) * 2 * kv_heads * dim
        start, columns = 4 * (token * heads + own[0]) * dim, own // (heads // kv_heads) * dim
        weights = _scores(floats(queries + start), floats(cache), slots, columns, dim)
        for head in range(len(own)):
            softmax(floats(np.int64(weights[head].ctypes.data)), len(slots), from_bits(scale))
        _mix(floats(results + start), weights, floats(cache + 4 * kv_heads * dim), slots, columns, dim)
