"""The sampling values that a checkpoint's generation config supplies."""

from dataclasses import replace

import pytest

from shardline.cluster.config import RequestLimits
from shardline.cluster.gateway.card import read_card
from shardline.cluster.gateway.validation import LARGEST, read_sampling
from shardline.models.errors import SetupError
from shardline.protos import inference_pb2 as pb
from shardline.workers.requests import Sampling


@pytest.fixture(scope="module")
def card(tiny):
    return read_card(str(tiny("llava")))


def sampling(card, defaults, **asked):
    card = replace(card, defaults={"temperature": 1} | defaults)
    return read_sampling(pb.Sampling(seed=0, **asked), card, RequestLimits())


@pytest.mark.parametrize(
    "defaults",
    [
        *({name: off} for name in ("top_k", "min_p", "repetition_penalty", "max_tokens") for off in (-1, 0)),
        *({"top_p": off} for off in (-1, 1.5)),
        {"top_k": 2**40},
    ],
    ids=str,
)
def test_a_default_that_means_off_is_off(card, defaults):
    assert sampling(card, defaults) == Sampling(max_tokens=LARGEST, temperature=1, stop_tokens=card.stop_tokens)


def test_other_defaults_are_taken(card):
    taken = sampling(card, {"top_k": 20.0, "top_p": 0.8, "temperature": 0.7, "max_tokens": 9}, top_p=0.5)
    assert (repr(taken.top_k), taken.top_p, taken.temperature, taken.max_tokens) == ("20", 0.5, 0.7, 9)


@pytest.mark.parametrize(
    ("name", "value"),
    [("top_k", -2), ("top_k", 1.5), ("top_p", "0.9"), ("min_p", 2), ("temperature", float("nan")), ("temperature", [])],
)
def test_a_senseless_default_is_named_unless_the_request_can_do_without_it(card, name, value):
    with pytest.raises(SetupError, match=f"{name} in the model's generation_config.json"):
        sampling(card, {name: value})
    assert getattr(sampling(card, {name: value}, **{name: 1}), name) == 1
    assert sampling(card, {name: value}, temperature=0).temperature == 0


def test_stop_tokens_that_the_model_lacks_are_left_out(card):
    assert sampling(replace(card, stop_tokens=frozenset({2, -1, 10**9, "</s>"})), {}).stop_tokens == {2}
