"""Attention for single tokens, which reads the cache where it lies."""

import math
from typing import Any

import numpy as np
from numba import carray

from shardline.models.contract.blocks import BLOCK_SIZE
from shardline.models.kernels.cpu.jit import (
    floats,
    from_bits,
    halves,
    inlined,
    integers,
    keep,
    kernel,
    thread_count,
    thread_index,
)
from shardline.models.kernels.cpu.lanes import (
    LANES,
    exp2,
    larger,
    largest,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
    total,
)

AHEAD = 8
"""How many keys early a key is fetched. The processor does not foresee these jumps by itself."""


@inlined
def slot_of(table: Any, position: int) -> Any:
    return table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE


@inlined
def exponentiate(scores: Any, count: int, scale: Any) -> Any:
    """Softmax but for the division, whose divisor it returns. `count` is a whole number of lanes."""
    highest = load(scores, 0)
    for key in range(LANES, count, LANES):
        highest = larger(highest, load(scores, key))
    factor = scale * np.float32(math.log2(math.e))
    shift, mass = splat(-largest(highest) * factor), splat(0)
    for key in range(0, count, LANES):
        weights = exp2(multiply_add(load(scores, key), splat(factor), shift))
        store(scores, key, weights)
        mass = multiply_add(weights, splat(1), mass)
    return total(mass)


@inlined
def _attend(
    queries: Any, cache: Any, results: Any, slots: Any, columns: Any, values_at: int, dim: int, scale: Any
) -> None:
    """Keys are the outer loop, so that the cache is read in the order in which it lies. They go four at a time."""
    count = len(slots) - AHEAD - 4
    width = -(-count // LANES) * LANES
    memory = np.empty(len(columns) * width, np.float32)
    scores = floats(np.int64(memory.ctypes.data))
    for key in range(0, count, 4):
        a, b, c, d = slots[key], slots[key + 1], slots[key + 2], slots[key + 3]
        for ahead in range(key + AHEAD, key + AHEAD + 4):
            for at in range(columns[0], columns[-1] + dim, LANES):
                prefetch(cache, slots[ahead] + at)
                prefetch(cache, slots[ahead] + values_at + at)
        for head in range(len(columns)):
            dot_a = dot_b = dot_c = dot_d = splat(0)
            for at in range(0, dim, LANES):
                query, column = load(queries, head * dim + at), columns[head] + at
                dot_a = multiply_add(query, load(cache, a + column), dot_a)
                dot_b = multiply_add(query, load(cache, b + column), dot_b)
                dot_c = multiply_add(query, load(cache, c + column), dot_c)
                dot_d = multiply_add(query, load(cache, d + column), dot_d)
            first = head * width + key
            scores[first], scores[first + 1] = total(dot_a), total(dot_b)
            scores[first + 2], scores[first + 3] = total(dot_c), total(dot_d)

    for head in range(len(columns)):
        memory[head * width + count : (head + 1) * width] = -np.inf
        share = splat(1 / exponentiate(floats(np.int64(memory.ctypes.data) + 4 * head * width), width, scale))
        for at in range(head * width, (head + 1) * width, LANES):
            store(scores, at, multiply_add(load(scores, at), share, splat(0)))

    for key in range(0, count, 4):
        a, b, c, d = slots[key], slots[key + 1], slots[key + 2], slots[key + 3]
        for head in range(len(columns)):
            first = head * width + key
            weight_a, weight_b = splat(scores[first]), splat(scores[first + 1])
            weight_c, weight_d = splat(scores[first + 2]), splat(scores[first + 3])
            for at in range(0, dim, LANES):
                mixed, column = load(results, head * dim + at), values_at + columns[head] + at
                mixed = multiply_add(weight_a, load(cache, a + column), mixed)
                mixed = multiply_add(weight_b, load(cache, b + column), mixed)
                mixed = multiply_add(weight_c, load(cache, c + column), mixed)
                store(results, head * dim + at, multiply_add(weight_d, load(cache, d + column), mixed))
    keep(memory)


@kernel
def attend_singly(arguments: Any) -> None:
    queries, cache, results, tables, firsts, ends, heads, kv_heads, dim, table_width = carray(arguments, 14)[:10]
    window, scale, itemsize, tokens = carray(arguments, 14)[10:]
    # With few tokens, threads divide each one's heads.
    parts = min(heads, thread_count()) if tokens < 2 * thread_count() else 1
    for task in range(thread_index(), tokens * parts, thread_count()):
        token, part = divmod(task, parts)
        own = np.arange(heads * part // parts, heads * (part + 1) // parts)
        start, columns = 4 * (token * heads + own[0]) * dim, own // (heads // kv_heads) * dim
        query, result = floats(queries + start), floats(results + start)
        for at in range(len(own) * dim):
            result[at] = 0
        end = integers(ends)[token]
        first = max(integers(firsts)[token], end - window)
        if first >= end:
            continue
        # The last key stands in for those past the end.
        slots, table = np.empty(end - first + AHEAD + 4, np.int64), integers(tables + 8 * token * table_width)
        for key in range(len(slots)):
            slots[key] = slot_of(table, min(first + key, end - 1)) * 2 * kv_heads * dim
        if itemsize == 2:
            _attend(query, halves(cache), result, slots, columns, kv_heads * dim, dim, from_bits(scale))
        else:
            _attend(query, floats(cache), result, slots, columns, kv_heads * dim, dim, from_bits(scale))
