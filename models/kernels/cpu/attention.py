"""Attention for runs of tokens, as two matrix products a tile of queries at a time."""

from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from shardline.models.kernels.cpu.decoding import attend_singly, slot_of, softmax
from shardline.models.kernels.cpu.jit import as_bits, floats, from_bits, inlined, integers, kernel, own_run
from shardline.models.kernels.cpu.lanes import LANES
from shardline.models.kernels.cpu.tile import float32_tile
from shardline.models.kernels.layout import Paging
from shardline.models.kernels.panels import PANEL, TILE_ROWS

NO_WINDOW = 2**40


def paged_attention(queries: Tensor, cache: Tensor, paging: Paging, scale: float, window: int | None = None) -> Tensor:
    tokens, heads, dim = queries.shape
    if "cpu" not in paging.memo:
        indices = [each.long().contiguous() for each in (paging.tables, paging.first, paging.end, paging.starts)]
        singles = next((index for index, count in enumerate(paging.counts) if count > 1), len(paging.counts))
        # The tensors are kept so that their addresses stay good.
        paging.memo["cpu"] = [each.data_ptr() for each in indices], paging.tables.shape[1], singles, indices
    (*indices, starts), table_width, singles, _ = paging.memo["cpu"]
    queries, result = queries.contiguous(), torch.empty(tokens, heads * dim, dtype=torch.float32)
    shape = heads, cache.shape[2] // 2, dim, table_width, window or NO_WINDOW, as_bits(scale)
    arguments = queries.data_ptr(), cache.data_ptr(), result.data_ptr(), *indices, *shape
    if singles := 0 if dim % LANES else singles:
        attend_singly(True, *arguments, singles)
    if singles < tokens:
        _attend(True, *arguments, starts, singles, len(paging.counts), heads * dim, 2 * shape[1] * dim)
    return result


def full_attention(qkv: Tensor) -> Tensor:
    images, patches, heads, dim = qkv.shape
    qkv, heads = qkv.contiguous(), heads // 3
    result = qkv.new_empty(images, patches, heads * dim)
    first, end = torch.tensor([[0], [patches]]).repeat(1, images * patches)
    starts = torch.arange(images + 1) * patches
    pointers = qkv.data_ptr(), qkv[0, 0, heads].data_ptr(), result.data_ptr(), 0, first.data_ptr(), end.data_ptr()
    shape = heads, heads, dim, 0, NO_WINDOW, as_bits(dim**-0.5)
    _attend(True, *pointers, *shape, starts.data_ptr(), 0, images, 3 * heads * dim, 3 * heads * dim)
    return result


@inlined
def _pack(keys: Any, values: Any, source: Any, slots: Any, values_at: int, dim: int) -> None:
    """One head's keys and values, as panels."""
    for key in range(len(slots)):
        for at in range(dim):
            keys[key // PANEL, at, key % PANEL] = source[slots[key] + at]
        for panel in range(values.shape[0]):
            for at in range(min(PANEL, dim - panel * PANEL)):
                values[panel, key, at] = source[slots[key] + values_at + panel * PANEL + at]


@kernel
def _attend(arguments: Any) -> None:
    """Without tables, a sequence's keys lie in a row, where its queries do."""
    queries, cache, results, tables, firsts, ends, heads, kv_heads, dim, table_width = carray(arguments, 17)[:10]
    window, scale, starts, first_sequence, sequences, query_width, slot_width = carray(arguments, 17)[10:]
    for sequence in range(first_sequence, sequences):
        start, count = integers(starts)[sequence], integers(starts)[sequence + 1] - integers(starts)[sequence]
        end = carray(integers(ends + 8 * start), count)
        first = np.empty(count, np.int64)
        base = length = end[0]
        for row in range(count):
            first[row] = min(end[row], max(integers(firsts)[start + row], end[row] - window))
            base, length = min(base, first[row]), max(length, end[row])
        length -= base
        slots, table = np.empty(length, np.int64), integers(tables + 8 * sequence * table_width)
        for key in range(length):
            slots[key] = (slot_of(table, base + key) if tables else start + base + key) * slot_width

        keys = np.zeros((length // PANEL + 1, dim, PANEL), np.float32)
        values = np.zeros((-(-dim // PANEL), length + 1, PANEL), np.float32)
        scores, mixed = (
            np.empty((TILE_ROWS, len(keys) * PANEL), np.float32),
            np.empty((TILE_ROWS, len(values) * PANEL), np.float32),
        )
        scores_at, mixed_at = np.int64(scores.ctypes.data), np.int64(mixed.ctypes.data)
        tiles, packed, idle = -(-count // TILE_ROWS), -1, (scores_at, 0)
        for task in own_run(heads * tiles):
            head, top = task // tiles, task % tiles * TILE_ROWS
            kv_head = head // (heads // kv_heads)
            if packed != kv_head:
                _pack(keys, values, floats(cache + 4 * kv_head * dim), slots, kv_heads * dim, dim)
                packed = kv_head
            rows, low, high = min(TILE_ROWS, count - top), length, 0
            for row in range(top, top + rows):
                low, high = min(low, first[row] - base), max(high, end[row] - base)

            asking = queries + 4 * ((start + top) * query_width + head * dim), query_width
            for panel in range(low // PANEL, -(-high // PANEL)):
                into = scores_at + 4 * panel * PANEL, scores.shape[1]
                float32_tile(rows, dim, asking, np.int64(keys[panel].ctypes.data), into, idle)
            for row in range(rows):
                seen_from, seen_to = first[top + row] - base, end[top + row] - base
                scores[row, low:seen_from] = 0
                scores[row, seen_to:high] = 0
                softmax(
                    floats(scores_at + 4 * (row * scores.shape[1] + seen_from)), seen_to - seen_from, from_bits(scale)
                )
            for panel in range(len(values)):
                weights, into = (scores_at + 4 * low, scores.shape[1]), (mixed_at + 4 * panel * PANEL, mixed.shape[1])
                float32_tile(rows, high - low, weights, np.int64(values[panel, low:].ctypes.data), into, idle)
            for row in range(rows):
                result = floats(results + 4 * ((start + top + row) * heads + head) * dim)
                for at in range(dim):
                    result[at] = mixed[row, at]
