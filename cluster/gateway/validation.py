"""Checks a request's fields, and names the one that is wrong."""

import asyncio
import math
import secrets
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from google.protobuf.message import Message

from shardline.cluster.config import RequestLimits
from shardline.cluster.gateway.card import Card
from shardline.cluster.gateway.errors import quoted
from shardline.models.errors import InputError, SetupError
from shardline.protos import inference_pb2 as pb
from shardline.workers import grammar
from shardline.workers.requests import Sampling

ROLES = ("system", "user", "assistant")
LARGEST = 2**31 - 1
# Each field's least and greatest value.
SAMPLING = {
    "max_tokens": (1, LARGEST),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, LARGEST),
    "min_p": (0, 1),
    "seed": (-math.inf, math.inf),
    "logprobs": (0, 20),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
MEDIA_OPTIONS = {"frame_rate": (0.001, 1000), "max_frames": (1, LARGEST), "max_pixels": (1, LARGEST), "tiling": (0, 1)}
COLDEST = 1e-5
"""Dividing logits by less would overflow, and choose the same token as 0 does."""
CHARACTERS_PER_TOKEN = 64
"""More than any text averages, so a longer one is refused without tokenizing it."""

GENERATION_CONFIG_NAMES = {"max_tokens": "max_new_tokens"}
FILTERS = ("top_k", "top_p", "min_p")

_good_schemas: LRUCache[tuple[Path, str], bool] = LRUCache(256)


def read_sampling(sampling: pb.Sampling, card: Card, limits: RequestLimits) -> Sampling:
    if len(sampling.stop) > limits.stop_strings:
        raise InputError(f"sampling.stop has {len(sampling.stop)} strings; the limit is {limits.stop_strings}.")
    if any(not 0 < len(stop) <= limits.stop_string_length for stop in sampling.stop):
        raise InputError(f"Each string in sampling.stop must have 1 to {limits.stop_string_length} characters.")
    asked = _set(sampling, "sampling", SAMPLING)
    values = {"max_tokens": LARGEST, "seed": secrets.randbits(63), **_checkpoint_defaults(card, asked), **asked}
    if values["temperature"] < COLDEST or values.get("top_p") == 0:
        values["temperature"] = 0
    return Sampling(**values, stop_tokens=frozenset() if sampling.ignore_eos else _stop_tokens(card))


def _checkpoint_defaults(card: Card, asked: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's values for the fields that a request needs and left unset, checked as a request's are."""
    is_greedy = asked.get("temperature", card.defaults["temperature"]) == 0
    values = {}
    for name, value in card.defaults.items():
        if name in asked or (is_greedy and name in FILTERS):
            continue
        is_number = type(value) in (int, float)
        if is_number and _means_off(name, value):
            continue
        least, greatest = SAMPLING[name]
        is_count = greatest == LARGEST
        if not is_number or not least <= value <= greatest or (is_count and value != int(value)):
            raise SetupError(
                f"{GENERATION_CONFIG_NAMES.get(name, name)} in the model's generation_config.json must be "
                f"{_allowed(least, greatest)}, not {value!a:.80}; mend the file, or set sampling.{name}."
            )
        values[name] = int(value) if is_count else value
    return values


def _means_off(name: str, value: float) -> bool:
    """Whether a generation config's value asks for no limit or filter, as transformers or vLLM would take it."""
    if name == "temperature":
        return False
    if name == "top_p":
        return value == -1 or value >= 1  # 0 keeps the likeliest token alone.
    return value in (-1, 0) or (name in ("top_k", "max_tokens") and value > LARGEST)


def _stop_tokens(card: Card) -> frozenset[int]:
    """Those that the model can produce. Some checkpoints write -1 for none."""
    vocabulary = card.prompter.config.text_config.vocab_size
    return frozenset(token for token in card.stop_tokens if type(token) is int and 0 <= token < vocabulary)


async def with_schema(
    sampling: Sampling,
    asked: pb.Sampling,
    card: Card,
    slot: Callable[[], AbstractAsyncContextManager[None]] = nullcontext,
) -> Sampling:
    """Add the request's schema, if it has one, once it has compiled here, inside `slot`, as it will on the replica."""
    if not (schema := asked.json_schema):
        return sampling
    if asked.stop or asked.ignore_eos:
        field = "stop" if asked.stop else "ignore_eos"
        raise InputError(
            f"sampling.{field} cannot be combined with sampling.json_schema, which decides where the answer ends."
        )
    key = card.folder, schema
    if not _good_schemas.get(key):
        async with slot():
            if key not in _good_schemas:  # A request that was ahead of this one may have had the same.
                arguments = schema, card.prompter.tokenizer, sampling.stop_tokens
                await asyncio.wrap_future(grammar.background.submit(grammar.check_schema, *arguments))
                _good_schemas[key] = True
    return replace(sampling, json_schema=schema)


def read_options(options: pb.MediaOptions, card: Card) -> dict[str, Any]:
    values = _set(options, "media_options", MEDIA_OPTIONS)
    if foreign := sorted(values.keys() - card.prompter.options):
        known = ", ".join(sorted(card.prompter.options)) or "none"
        raise InputError(f"This model does not have media_options.{foreign[0]}; it has {known}.")
    return values


def check_messages(messages: Iterable[pb.Message], card: Card, limits: RequestLimits) -> None:
    if not messages:
        raise InputError("messages is empty.")
    modalities, characters = [], 0
    for index, message in enumerate(messages):
        if message.role not in ROLES:
            raise InputError(f"messages[{index}].role is {quoted(message.role)}, not one of {', '.join(ROLES)}.")
        if not message.parts:
            raise InputError(f"messages[{index}].parts is empty.")
        for place, part in enumerate(message.parts):
            kind: Any = part.WhichOneof("content")
            if kind is None:
                raise InputError(f"messages[{index}].parts[{place}] has no text, image, audio or video.")
            if kind != "text":
                modalities.append(kind)
            characters += len(part.text) + 1
            if characters > card.context * CHARACTERS_PER_TOKEN:
                raise InputError(f"The prompt is far longer than the context of {card.context} tokens.")
    if len(modalities) > limits.items:
        raise InputError(f"The request has {len(modalities)} media parts; the limit is {limits.items}.")
    card.prompter.check_counts(modalities)


def _set(message: Message, prefix: str, ranges: dict[str, Any]) -> dict[str, Any]:
    values = {field.name: value for field, value in message.ListFields() if field.name in ranges}
    for name, value in values.items():
        least, greatest = ranges[name]
        if not least <= value <= greatest:
            raise InputError(f"{prefix}.{name} must be {_allowed(least, greatest)}, not {value}.")
    return values


def _allowed(least: float, greatest: float) -> str:
    return f"at least {least}" if greatest == LARGEST else f"from {least} to {greatest}"
