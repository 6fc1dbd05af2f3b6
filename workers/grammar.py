"""Holds answers to a JSON Schema. llguidance says which tokens may come next, and is imported on first use."""

import json
import logging
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from shardline.models.errors import InputError
from shardline.workers import grammar_trial
from shardline.workers.requests import Request

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

log = logging.getLogger(__name__)

SCHEMA_CHARACTERS = 65536
# Given a free hand with whitespace, a model may write nothing else until it runs out of tokens.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
INLINE_SECONDS = 0.0005
"""The most that a request's masks take of the engine's own thread, on average for each token."""

background = ThreadPoolExecutor(2, "grammar")
"""Schemas have threads of their own, so that slow ones hold up no other work."""


def check_schema(schema: str, tokenizer: Any, stop_tokens: frozenset[int]) -> None:
    """Refuse a schema that cannot be used. A client's schema passes this before any engine sees it."""
    command = [sys.executable, "-P", grammar_trial.__file__]
    trial = subprocess.run(command, input=_grammar(schema), capture_output=True, text=True)
    if trial.returncode < 0:
        limits = f"{grammar_trial.CPU_SECONDS} s or {grammar_trial.MEMORY_BYTES >> 20} MiB"
        raise InputError(f"sampling.json_schema is too large: compiling it takes more than {limits}.")
    if trial.returncode:
        raise RuntimeError(f"A schema's trial did not run: {trial.stderr}")
    compile_schema(schema, tokenizer, stop_tokens)


def compile_schema(schema: str, tokenizer: Any, stop_tokens: frozenset[int]) -> "LLMatcher":
    """A matcher at the start of an answer. This may be slow, but leaves the GIL free."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(_vocabulary(tokenizer, stop_tokens), _grammar(schema), log_level=0, limits=limits)
    matcher.compute_bitmask()  # Some limits are met only here.
    if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        cause = problems[0].replace("<non-verbose/>", "").replace("NoExtensionBias", "no answer satisfies it")
        cause = " ".join(cause.split())[:300].encode("unicode_escape").decode()
        raise InputError(f"sampling.json_schema cannot be used: {cause}.")
    return matcher


def _grammar(schema: str) -> str:
    from llguidance import grammar_from

    if len(schema) > SCHEMA_CHARACTERS:
        raise InputError(f"sampling.json_schema has {len(schema)} characters; the limit is {SCHEMA_CHARACTERS}.")
    try:
        parsed = json.loads(schema)
        # Python also reads NaN, lone surrogates and endless nesting, which llguidance does not.
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise InputError(f"sampling.json_schema is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise InputError("sampling.json_schema must be a JSON object.")
    return grammar_from("json_schema", json.dumps(parsed | {"x-guidance": LAYOUT}))


@lru_cache(8)
def _vocabulary(tokenizer: Any, stop_tokens: frozenset[int]) -> "LLTokenizer":
    from llguidance.hf import from_tokenizer

    if not stop_tokens:
        raise InputError("sampling.json_schema needs an end-of-text token to end the answer with.")
    try:
        return from_tokenizer(tokenizer, eos_token=sorted(stop_tokens))
    except ValueError as error:
        raise InputError(f"sampling.json_schema cannot be used with this model's tokenizer: {error}.") from None


class Constraint:
    """One request's place in its schema. Compiling, and any mask that is slow, happen while other requests run."""

    def __init__(self, request: Request, tokenizer: Callable[[], Any]) -> None:
        self._stop_tokens = request.sampling.stop_tokens
        self._overdrawn = 0.0
        self._mask = background.submit(self._start, request.sampling.json_schema, tokenizer, list(request.answer))

    @property
    def is_ready(self) -> bool:
        return self._mask.done()

    @property
    def mask(self) -> bytes:
        """Once ready: a bit for each token that may come next, lowest first. Empty if the answer cannot go on."""
        return self._mask.result()

    def advance(self, token: int) -> None:
        if self._overdrawn:
            self._mask = background.submit(self._mask_after, [token])
        else:
            self._mask = Future()
            self._mask.set_result(self._mask_after([token]))

    def cancel(self) -> None:
        self._mask.cancel()

    def _start(self, schema: str, tokenizer: Callable[[], Any], answer: list[int]) -> bytes:
        try:
            self._matcher = compile_schema(schema, tokenizer(), self._stop_tokens)
        except Exception:
            log.exception("A schema could not be compiled.")
            return b""
        mask, self._overdrawn = self._mask_after(answer), 0
        return mask

    def _mask_after(self, tokens: list[int]) -> bytes:
        started = time.thread_time()
        self._matcher.consume_tokens(tokens)
        mask = bytearray(self._matcher.compute_bitmask())
        # A stop token that is also ordinary text would otherwise end the answer inside a string.
        for token in () if self._matcher.is_accepting() else self._stop_tokens:
            mask[token // 8] &= ~(1 << token % 8)
        self._overdrawn = max(0, self._overdrawn + time.thread_time() - started - INLINE_SECONDS)
        return b"" if self._matcher.is_error() or mask == bytes(len(mask)) else bytes(mask)
