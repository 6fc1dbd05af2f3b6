"""Gumbel-max sampling with the plain kernel's noise. One program takes a row through every filter, without a sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.models.kernels.gpu.launch import dense_rows

TILE = 4096


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, keys: Tensor) -> Tensor:
    logits = dense_rows(logits)
    rows, vocabulary = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    settings = (each.contiguous() for each in (temperature, top_k, top_p, min_p, keys))
    _sample[(rows,)](logits, tokens, *settings, logits.stride(0), vocabulary, TILE=TILE, num_warps=32)
    return tokens


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps", "min_ps", "keys"])
def _sample(logits, tokens, temperatures, top_ks, top_ps, min_ps, keys, stride, vocabulary, TILE: tl.constexpr):
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * stride
    temperature, top_k, top_p = tl.load(temperatures + index), tl.load(top_ks + index), tl.load(top_ps + index)
    noisy = temperature != 0
    divisor = tl.where(noisy, temperature, 1.0)
    key_a = tl.load(keys + 2 * index).to(tl.uint32, bitcast=True)
    key_b = tl.load(keys + 2 * index + 1).to(tl.uint32, bitcast=True)

    _, _, top = _partition(row, vocabulary, float("inf"), TILE)
    kth = tl.full([], float("-inf"), tl.float32)
    if noisy & (top_k > 0) & (top_k < vocabulary):
        kth = tl.div_rn(_kth_largest(row, vocabulary, top_k, top, TILE) - top, divisor)
    floor = tl.maximum(kth, tl.log(tl.load(min_ps + index)))

    # A winner with top_p of the mass above it gives way to the winner among those above it.
    token, mass = _draw(row, vocabulary, top, divisor, noisy, key_a, key_b, kth, floor, float("-inf"), TILE)
    allowed = top_p * mass
    unsettled = noisy & (top_p < 1)
    while unsettled:
        level = tl.div_rn(tl.load(row + token) - top, divisor)
        rival, above = _draw(row, vocabulary, top, divisor, noisy, key_a, key_b, kth, floor, level, TILE)
        unsettled = (above >= allowed) & (above > 0) & (rival != token)
        token = tl.where(unsettled, rival, token)
    tl.store(tokens + index, token)


@triton.jit
def _partition(row, vocabulary, pivot, TILE: tl.constexpr):
    """How many logits reach the pivot, the least of those, and the greatest of the others."""
    count = tl.zeros([TILE], tl.int32)
    least = tl.full([TILE], float("inf"), tl.float32)
    greatest = tl.full([TILE], float("-inf"), tl.float32)
    for start in range(0, vocabulary, TILE):
        token = start + tl.arange(0, TILE)
        x = tl.load(row + token, token < vocabulary, float("-inf"))
        count += (x >= pivot).to(tl.int32)
        least = tl.where((x >= pivot) & (x < least), x, least)
        greatest = tl.where((x < pivot) & (x > greatest), x, greatest)
    return tl.sum(count), tl.min(least), tl.max(greatest)


@triton.jit
def _kth_largest(row, vocabulary, k, high, TILE: tl.constexpr):
    """Bisection whose bounds move to actual logits, so that it ends on one after about ten passes."""
    low = tl.full([], -3e38, tl.float32)
    while low < high:
        middle = 0.5 * low + 0.5 * high
        count, least, greatest = _partition(row, vocabulary, tl.where(middle > low, middle, high), TILE)
        low = tl.where(count >= k, least, low)
        high = tl.where(count == k, least, tl.where(count < k, greatest, high))
    return high


@triton.jit
def _draw(row, vocabulary, top, divisor, noisy, key_a, key_b, kth, floor, level, TILE: tl.constexpr):
    """Among scaled logits above `level`: the winner of those that reach `floor`, and the mass that reaches `kth`."""
    best = tl.full([TILE], float("-inf"), tl.float32)
    winner = tl.zeros([TILE], tl.int32)
    mass = tl.zeros([TILE], tl.float32)
    for start in range(0, vocabulary, TILE):
        token = start + tl.arange(0, TILE)
        scaled = tl.div_rn(tl.load(row + token, token < vocabulary, float("-inf")) - top, divisor)
        mass += tl.where((scaled > level) & (scaled >= kth), tl.exp(scaled), 0.0)
        bits = _mix(_mix(token.to(tl.uint32) ^ key_a) + key_b)
        uniform = ((bits & 0x7FFFFF).to(tl.float32) + 0.5) * 2.0**-23
        score = tl.where(noisy, -tl.log(-tl.log(uniform)), 0.0) + scaled
        better = (scaled > level) & (scaled >= floor) & (score > best)
        best, winner = tl.where(better, score, best), tl.where(better, token, winner)
    return tl.min(tl.where(best == tl.max(best), winner, vocabulary - 1)), tl.sum(mass)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
