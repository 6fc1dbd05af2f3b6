"""Behind attention sinks, the compiled CPU attention is at least as exact as bfloat16, at any length.

A sink is a key that takes most of every query's attention. Each other key then has a tiny weight, yet together they
matter, and most of all when the sink's value is nearly zero, as it is in trained models.
"""

import math

import pytest
import torch

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.kernels import cpu
from shardline.models.kernels.layout import Paging
from shardline.models.kernels.plain import attention as plain

DIM = 64
SCALE = DIM**-0.5

# The share of the attention that each sink takes.
SINKS = {"one": [0.9], "overwhelming": [0.999], "unequal": [0.7, 0.1, 0.05], "many": [0.1] * 9}
each_kind_of_sink = pytest.mark.parametrize("shares", SINKS.values(), ids=SINKS)
each_spread = pytest.mark.parametrize("spread", [0, 1], ids=["even", "uneven"])


def with_sinks(query_count, length, shares, spread, first_sink):
    """Return the queries, keys and values of one head. The scores of ordinary keys have the deviation `spread`."""
    generator = torch.Generator().manual_seed(0)
    queries, keys, values, mean = (torch.randn(n, DIM, generator=generator) for n in (query_count, length, length, 1))
    queries *= spread
    values += mean
    # The first channel holds the score of each sink.
    queries[:, 0], keys[:, 0] = 1 / SCALE, 0
    whole_mass = length * math.exp(spread**2 / 2) / (1 - sum(shares))
    for position, share in enumerate(shares, first_sink):
        keys[position] = 0
        keys[position, 0] = math.log(share * whole_mass)
        values[position] *= 0.01
    return queries, keys, values


def assert_as_exact_as_bfloat16(ours, attend_in):
    true = attend_in(torch.float64)
    assert (ours - true).norm() <= (attend_in(torch.bfloat16) - true).norm()


@each_kind_of_sink
@each_spread
@pytest.mark.parametrize("length", [300, 2000, 8192, 32_000])
@pytest.mark.parametrize("count", [1, 20], ids=["decode", "prompt"])
def test_paged_attention(count, length, spread, shares):
    queries, keys, values = with_sinks(count, length, shares, spread, first_sink=0)
    queries, blocks = queries[:, None], blocks_for(length)
    cache = torch.zeros(blocks, BLOCK_SIZE, 2, DIM)
    cache.view(-1, 2, DIM)[:length] = torch.stack([keys, values], 1)

    def paging():
        tables, starts = torch.arange(blocks)[None], torch.tensor([0, count])
        end = torch.arange(length - count, length) + 1
        return Paging(starts[:0], tables, starts, torch.zeros_like(end), end, [count], [length])

    assert_as_exact_as_bfloat16(
        cpu.paged_attention(queries, cache.half(), paging(), SCALE),
        lambda dtype: plain.paged_attention(queries.to(dtype), cache.to(dtype), paging(), SCALE),
    )


@each_kind_of_sink
@each_spread
def test_a_tower_whose_sinks_are_in_the_middle_of_the_image(spread, shares):
    patches = 1600
    qkv = torch.stack(with_sinks(patches, patches, shares, spread, first_sink=1020), 1)[None]
    assert_as_exact_as_bfloat16(
        cpu.full_attention(qkv, is_exact=False), lambda dtype: plain.full_attention(qkv.to(dtype), is_exact=True)
    )
