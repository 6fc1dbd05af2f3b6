"""Streamed text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.cluster.gateway.text import TextStream
from tests.support.tokenizing import byte_tokenizer, piece_tokenizer

TOKENIZERS = {"bytes": byte_tokenizer(["<s>"]), "pieces": piece_tokenizer(["<s>"])}
ALPHABET = "ab é😀語\n"


@pytest.mark.parametrize("kind", TOKENIZERS)
@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.text(ALPHABET, min_size=1), st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=1))
def test_deltas_are_whole_characters_up_to_the_stop_string(kind, text, stops):
    tokenizer = TOKENIZERS[kind]
    tokens = tokenizer.encode(text).ids
    stream, deltas = TextStream(tokenizer.decode, stops), []
    for count, token in enumerate(tokens, 1):
        deltas.append(stream.push(token, is_last=count == len(tokens)))
        if stream.has_stopped:
            break
    assert "".join(deltas) == (text.partition(stops[0])[0] if stops else text)
    assert stream.has_stopped == any(stop in text for stop in stops)


def test_the_earliest_stop_string_wins():
    stream = TextStream(lambda tokens: "".join(["a", "bcde"][token] for token in tokens), ["de", "abc"])
    assert [stream.push(0), stream.push(1), stream.has_stopped] == ["", "", True]
