"""Attention for runs of tokens, as two products in 16-bit integers, a tile of queries at a time.

The integers of a vector share one scale, so a large softmax weight, as of an attention sink, would round the small ones
to zero, and in a long prompt those add up to much. So the few heavy keys of each query are mixed in float32, and the
others are rounded in spans, each with its own scales.
"""

from typing import Any

import numpy as np
import torch
from numba import carray
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from shardline.models.kernels.cpu.decoding import attend_singly, exponentiate, slot_of
from shardline.models.kernels.cpu.jit import (
    as_bits,
    floats,
    from_bits,
    halves,
    inlined,
    int16s,
    int32s,
    integers,
    keep,
    kernel,
    own_run,
)
from shardline.models.kernels.cpu.lanes import (
    LANES,
    add,
    lanes_above,
    load,
    load_one,
    multiply_add,
    splat,
    store,
    store_truncated,
    total,
)
from shardline.models.kernels.cpu.tile import ROW_HEADER, blank_rows, rounded, scale_for, to_words, w16_x16_tile
from shardline.models.kernels.layout import Paging
from shardline.models.kernels.panels import PANEL, PANEL_HEADER, TILE_ROWS
from shardline.models.kernels.plain import attention as plain

NO_WINDOW = 2**40
SPAN = 512
"""So many keys have their weights, and their values, rounded together. The error grows with this number alone."""
HEAVY = 1 / 8
"""A key is heavy if it has more than this share of a query's attention."""
DITHER = (np.arange(SPAN) * (1 + 5**0.5) / 2 % 1).astype(np.float32)
"""Multiples of the golden ratio, whose fractions spread evenly. Adding one makes rounding down right on average."""


def paged_attention(queries: Tensor, cache: Tensor, paging: Paging, scale: float, window: int | None = None) -> Tensor:
    tokens, heads, dim = queries.shape
    if "cpu" not in paging.memo:
        indices = [each.long().contiguous() for each in (paging.tables, paging.first, paging.end, paging.starts)]
        singles = next((index for index, count in enumerate(paging.counts) if count > 1), len(paging.counts))
        # The tensors are kept so that their addresses stay good.
        paging.memo["cpu"] = [each.data_ptr() for each in indices], paging.tables.shape[1], singles, indices
    (*indices, starts), table_width, singles, _ = paging.memo["cpu"]
    singles = 0 if dim % LANES else singles
    if singles < tokens and cache.dtype is torch.float32:  # Such a cache asks for exact arithmetic.
        return plain.paged_attention(queries, cache, paging, scale, window)
    queries, result = queries.contiguous(), torch.empty(tokens, heads * dim, dtype=torch.float32)
    shape = heads, cache.shape[2] // 2, dim, table_width, window or NO_WINDOW, as_bits(scale), cache.itemsize
    arguments = queries.data_ptr(), cache.data_ptr(), result.data_ptr(), *indices, *shape
    if singles:
        attend_singly(True, *arguments, singles)
    if singles < tokens:
        _attend(True, *arguments, starts, singles, len(paging.counts), heads * dim, 2 * shape[1] * dim)
    return result


def full_attention(qkv: Tensor, is_exact: bool) -> Tensor:
    if is_exact:
        return plain.full_attention(qkv, is_exact)
    images, patches, heads, dim = qkv.shape
    qkv, heads = qkv.contiguous(), heads // 3
    result = qkv.new_empty(images, patches, heads * dim)
    first, end = torch.tensor([[0], [patches]]).repeat(1, images * patches)
    starts = torch.arange(images + 1) * patches
    pointers = qkv.data_ptr(), qkv[0, 0, heads].data_ptr(), result.data_ptr(), 0, first.data_ptr(), end.data_ptr()
    shape = heads, heads, dim, 0, NO_WINDOW, as_bits(dim**-0.5), qkv.itemsize
    _attend(True, *pointers, *shape, starts.data_ptr(), 0, images, 3 * heads * dim, 3 * heads * dim)
    return result


@inlined
def _gather(rows: Any, source: int, slots: Any, dim: int, itemsize: int) -> None:
    for key in range(len(slots)):
        address = source + slots[key] * itemsize
        for at in range(dim):
            rows[key, at] = load_one(halves(address), at) if itemsize == 2 else floats(address)[at]


@inlined
def _pack_keys(rows: Any, count: int, dim: int, panels: int, stride: int, spare_row: int) -> None:
    """A column for each key."""
    for key in range(count):
        to_words(np.int64(rows.ctypes.data) + key * rows.strides[0], dim, spare_row)
        column = panels + key // PANEL * stride + 4 * (key % PANEL)
        floats(column)[0] = floats(spare_row)[0]
        for pair in range(-(-dim // 2)):
            int32s(column + PANEL_HEADER)[pair * PANEL] = int32s(spare_row + ROW_HEADER)[pair]


@inlined
def _pack_values(rows: Any, count: int, panels: int, stride: int) -> None:
    """A column for each channel."""
    scales = np.zeros(rows.shape[1], np.float32)
    for key in range(count):
        for at in range(len(scales)):
            scales[at] += rows[key, at] * rows[key, at]
    for at in range(len(scales)):
        scale = floats(panels + at // PANEL * stride)[at % PANEL] = scale_for(scales[at])
        scales[at] = 1 / scale
    for pair in range(-(-count // 2)):
        for panel in range(len(scales) // PANEL):
            words = int32s(panels + panel * stride + PANEL_HEADER + 4 * pair * PANEL)
            for at in range(PANEL):
                column = np.uint64(panel * PANEL + at)
                even, odd = rows[2 * pair, column] * scales[column], rows[2 * pair + 1, column] * scales[column]
                words[at] = rounded(even) & 0xFFFF | rounded(odd) << 16


@inlined
def _mix_heavy_keys(weights: Any, count: int, limit: Any, values: int, sums: Any, channels: int) -> None:
    """Set `sums` to the weighted values of the keys whose weights exceed the limit, and those weights to zero."""
    for at in range(0, channels, LANES):
        store(sums, at, splat(0))
    if limit >= 1:  # No weight is more than 1.
        return
    for first in range(0, count, LANES):
        heavy = lanes_above(load(weights, first), splat(limit))
        while heavy:
            key = first + trailing_zeros(heavy)
            heavy &= heavy - 1
            value = floats(values + 4 * key * channels)
            for at in range(0, channels, LANES):
                store(sums, at, multiply_add(splat(weights[key]), load(value, at), load(sums, at)))
            weights[key] = 0


@inlined
def _round_weights(weights: Any, count: int, row: int) -> None:
    """As `to_words`, but with dither, so that many weights that are each less than half a step keep their sum."""
    squares = splat(0)
    for at in range(0, count, LANES):
        squares = multiply_add(load(weights, at), load(weights, at), squares)
    scale = floats(row)[0] = scale_for(total(squares))
    factor, dither = splat(np.float32(1) / scale), floats(np.int64(DITHER.ctypes.data))
    for at in range(0, count, LANES):
        store_truncated(int16s(row + ROW_HEADER), at, multiply_add(load(weights, at), factor, load(dither, at)))


@kernel
def _attend(arguments: Any) -> None:
    """Without tables, a sequence's keys lie in a row, where its queries do."""
    queries, cache, results, tables, firsts, ends, heads, kv_heads, dim, table_width = carray(arguments, 18)[:10]
    window, scale, itemsize, starts, first_sequence, sequences, query_width, slot_width = carray(arguments, 18)[10:]
    pairs, channels = -(-dim // 2), -(-dim // PANEL) * PANEL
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

        width = -(-length // PANEL) * PANEL
        spans, span_width, value_panels = -(-width // SPAN), min(width, SPAN), channels // PANEL
        gathered, shares = np.zeros((width, channels), np.float32), np.empty(TILE_ROWS, np.float32)
        mixed, sums = np.empty((TILE_ROWS, channels), np.float32), np.empty((TILE_ROWS, channels), np.float32)
        scores = np.empty((TILE_ROWS, width + LANES), np.float32)  # The spare lanes stagger the rows in the cache.
        scores_at, mixed_at = np.int64(scores.ctypes.data), np.int64(mixed.ctypes.data)
        gathered_at, sums_at = np.int64(gathered.ctypes.data), np.int64(sums.ctypes.data)
        key_memory, keys, key_stride = blank_rows(width // PANEL, PANEL_HEADER + 4 * pairs * PANEL)
        value_memory, values, value_stride = blank_rows(spans * value_panels, PANEL_HEADER + 2 * span_width * PANEL)
        word_memory, words, word_stride = blank_rows(TILE_ROWS, 2 * max(span_width, channels))
        tiles, packed, idle = -(-count // TILE_ROWS), -1, (words, 0)
        for task in own_run(heads * tiles):
            head, top = task // tiles, task % tiles * TILE_ROWS
            kv_head = head // (heads // kv_heads)
            if packed != kv_head:
                packed = kv_head
                _gather(gathered, cache + itemsize * kv_head * dim, slots, dim, itemsize)
                _pack_keys(gathered, length, 2 * pairs, keys, key_stride, words)
                _gather(gathered, cache + itemsize * (kv_heads + kv_head) * dim, slots, dim, itemsize)
                for span in range(spans):
                    panels = values + span * value_panels * value_stride
                    _pack_values(gathered[span * SPAN :], min(SPAN, length - span * SPAN), panels, value_stride)
            rows, low, high = min(TILE_ROWS, count - top), length, 0
            for row in range(top, top + rows):
                low, high = min(low, first[row] - base), max(high, end[row] - base)
                to_words(
                    queries + 4 * ((start + row) * query_width + head * dim), dim, words + (row - top) * word_stride
                )
            low, high = low // PANEL * PANEL, -(-high // PANEL) * PANEL

            for key in range(low, high, PANEL):
                panel, into = keys + key // PANEL * key_stride, (scores_at + 4 * key, scores.strides[0])
                w16_x16_tile(rows, pairs, (words, word_stride), (panel, panel + PANEL_HEADER), into, idle)
            for row in range(rows):
                seen_from, seen_to = first[top + row] - base, end[top + row] - base
                scores[row, low:seen_from] = -np.inf
                scores[row, seen_to:high] = -np.inf
                if seen_from == seen_to:
                    scores[row, low:high] = 0
                    sums[row] = shares[row] = 0
                    continue
                weights = floats(scores_at + row * scores.strides[0] + 4 * low)
                mass = exponentiate(weights, high - low, from_bits(scale))
                shares[row] = 1 / mass
                exact_values, own_sums = gathered_at + 4 * low * channels, floats(sums_at + 4 * row * channels)
                _mix_heavy_keys(weights, high - low, mass * np.float32(HEAVY), exact_values, own_sums, channels)

            for span in range(low // SPAN, -(-high // SPAN)):
                begin, stop = max(low, span * SPAN), min(high, (span + 1) * SPAN)
                for row in range(rows):
                    weights = floats(scores_at + row * scores.strides[0] + 4 * begin)
                    _round_weights(weights, stop - begin, words + row * word_stride)
                for index in range(value_panels):
                    panel = values + (span * value_panels + index) * value_stride
                    seen = panel, panel + PANEL_HEADER + 2 * (begin % SPAN) * PANEL
                    into = mixed_at + 4 * index * PANEL, mixed.strides[0]
                    w16_x16_tile(rows, (stop - begin) // 2, (words, word_stride), seen, into, idle)
                for at in range(0, rows * channels, LANES):
                    store(floats(sums_at), at, add(load(floats(sums_at), at), load(floats(mixed_at), at)))
            for row in range(rows):
                result, share = floats(results + 4 * ((start + top + row) * heads + head) * dim), shares[row]
                for at in range(dim):
                    result[at] = floats(sums_at + 4 * row * channels)[at] * share
        keep((key_memory, value_memory, word_memory, scores, gathered, mixed, sums))
