"""Gumbel-max sampling that draws noise only for the tokens that could win."""

import heapq
import math
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from shardline.models.kernels.cpu.jit import floats, inlined, int32s, integers, kernel, own_run
from shardline.models.kernels.cpu.lanes import exp2

MOST_NOISE = 17
"""Above any that 23 bits can give."""


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, keys: Tensor) -> Tensor:
    arrays = [
        each.contiguous() for each in (logits, temperature.float(), top_k.int(), top_p.float(), min_p.float(), keys)
    ]
    tokens = torch.empty(len(logits), dtype=torch.int64)
    _sample(len(logits) > 1, *(each.data_ptr() for each in (*arrays, tokens)), *logits.shape)
    return tokens


@inlined
def _mix(x: Any) -> Any:
    x = np.uint32((x ^ x >> 16) * 0x85EBCA6B)
    x = np.uint32((x ^ x >> 13) * 0xC2B2AE35)
    return np.uint32(x ^ x >> 16)


@inlined
def _winner(scaled: Any, floor: Any, likeliest: int, key: Any) -> Any:
    """Among the tokens at or above `floor`, which the likeliest always is."""
    winner, best, limit = likeliest, -np.inf, floor
    for index in range(-1, len(scaled)):
        token = likeliest if index < 0 else index
        if scaled[token] < limit:
            continue
        bits = _mix(np.uint32(_mix(np.uint32(token ^ key[0])) + key[1])) & 2**23 - 1
        uniform = (bits + 0.5) * 2.0**-23
        # The noise is less than -log(1 - uniform), and this costs no logarithm.
        if index >= 0 and 0.99 * (1 - uniform) > exp2((scaled[token] - best) * math.log2(math.e)):
            continue
        score = scaled[token] - np.log(-np.log(uniform))
        if score > best:
            winner, best, limit = token, score, max(floor, np.float32(score - MOST_NOISE))
    return winner


@inlined
def _kth_largest(values: Any, k: int) -> Any:
    largest = list(values[:k])
    heapq.heapify(largest)
    for value in values[k:]:
        if value > largest[0]:
            heapq.heapreplace(largest, value)
    return largest[0]


@inlined
def _mass_from(scaled: Any, floor: Any) -> Any:
    mass = np.float32(0)
    for token in range(len(scaled)):
        mass += exp2(scaled[token] * np.float32(math.log2(math.e))) if scaled[token] >= floor else np.float32(0)
    return mass


@kernel
def _sample(arguments: Any) -> None:
    logits, temperatures, top_ks, top_ps, min_ps, keys, tokens, rows, vocabulary = carray(arguments, 9)
    scaled = np.empty(vocabulary, np.float32)
    for row in own_run(rows):
        x = carray(floats(logits + 4 * row * vocabulary), vocabulary)
        temperature, top_k, top_p = floats(temperatures)[row], int32s(top_ks)[row], floats(top_ps)[row]
        winner = likeliest = np.argmax(x)
        if temperature:
            highest = x[likeliest]
            for token in range(vocabulary):
                # In float64, since the reciprocal of a tiny temperature is too large for float32.
                scaled[token] = np.float64(x[token] - highest) / np.float64(temperature)
            kth = _kth_largest(scaled, top_k) if 0 < top_k < vocabulary else np.float32(-np.inf)
            key = int32s(keys + 8 * row)
            winner = _winner(scaled, max(kth, np.log(floats(min_ps)[row])), likeliest, key)
            allowed = top_p * _mass_from(scaled, kth) if top_p < 1 else np.inf
            # A winner outside the nucleus rules out everything as unlikely as itself.
            while top_p < 1 and scaled[winner] < 0:
                above = np.nextafter(scaled[winner], np.float32(0))
                if _mass_from(scaled, above) < allowed:
                    break
                winner = _winner(scaled, above, likeliest, key)
        integers(tokens)[row] = winner
