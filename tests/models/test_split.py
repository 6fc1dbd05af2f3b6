"""Any split of heads and widths reassembles."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.models.errors import SetupError
from shardline.models.parallel.split import ALIGNMENT, split_heads, split_width

seeded = settings(derandomize=True, max_examples=300, deadline=None)


@seeded
@given(st.integers(1, 300_000), st.integers(1, 64))
def test_widths_are_covered_once_and_aligned(width, ranks):
    ranks = min(ranks, width)
    shares = split_width(width, ranks)
    assert [share.held.start for share in shares] == [0, *(share.held.stop for share in shares[:-1])]
    assert (len(shares), shares[-1].held.stop) == (ranks, width)
    assert min(map(len, shares)) >= 1
    assert max(map(len, shares)) - min(map(len, shares)) <= ALIGNMENT
    if width >= ranks * ALIGNMENT:
        assert all(share.held.start % ALIGNMENT == 0 for share in shares)


@seeded
@given(st.integers(1, 16), st.integers(1, 9), st.data())
def test_each_query_head_is_held_once_beside_its_kv_head(kv_heads, per_kv, data):
    ranks = data.draw(st.integers(1, kv_heads * per_kv))
    split = split_heads(kv_heads * per_kv, kv_heads, 64, ranks)
    assert len(split) == ranks
    assert [head for heads in split for head in heads.query.held] == list(range(kv_heads * per_kv))
    for heads in split:
        group, remainder = divmod(len(heads.query), len(heads.kv))
        assert group
        assert not remainder
        assert [heads.kv.held[index // group] for index in range(len(heads.query))] == [
            head // per_kv for head in heads.query.held
        ]


def test_more_ranks_than_heads_is_refused():
    with pytest.raises(SetupError, match="10 is more than the model's 9 attention heads"):
        split_heads(9, 3, 64, 10)
