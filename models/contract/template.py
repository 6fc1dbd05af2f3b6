"""Chat templates and tokenizing, such that what a user types is always text and never a control token."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import jinja2
from tokenizers import Tokenizer

from shardline.models.contract.prompt import Item, Message
from shardline.models.contract.windows import WINDOW, encode_in_windows
from shardline.models.errors import InputError, SetupError

# Unicode noncharacters, which are reserved for a program's internal use.
BREAK = "\ufdd0\ufdef\ufdd7"
# Some vocabularies have a token for each of these, and their models read web pages in those tokens.
HTML = re.compile(
    r"</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|sub|sup"
    r"|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
REASONING_TAGS = ("<think>", "</think>")
SUSPECT_CHARACTERS = 8
"""For each token of the context. Ordinary text that fits has fewer, so a longer one is measured before it is copied."""


class Template:
    """Special tokens are matched before a tokenizer normalises its input. So a `BREAK` goes into users' text wherever
    one could begin, and a normaliser takes it out again: the match fails, and the text tokenizes as if untouched."""

    def __init__(self, tokenizer: Any, source: str | None, context: float = math.inf) -> None:
        """A long text is refused as soon as it is known to have more tokens than `context`."""
        if not source:
            raise SetupError("The checkpoint has no chat template; add a chat_template.jinja to its folder.")
        self._tokenizer = tokenizer
        self._source = source
        self._context = context
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        controls = [token for token in spec["added_tokens"] if _is_control(token, source)]
        for token in controls:
            token["normalized"] = False
        self._breaks = {ord(token["content"][0]): token["content"][0] + BREAK for token in controls}
        ordinary = {token["content"] for token in spec["added_tokens"]} - {token["content"] for token in controls}
        self._markup = {tag.translate(self._breaks): tag for tag in ordinary if HTML.fullmatch(tag)}
        self._reasoning = {tag.translate(self._breaks): tag for tag in REASONING_TAGS if "</think>" in source}
        mend = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [mend, *filter(None, [spec["normalizer"]])]}
        self._encoder = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
        sample = self._encoder.encode("a")
        own = [index for index, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        self._opening, self._closing = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]

    def escape(self, text: str, role: str = "user") -> str:
        """Keep text from matching control tokens. An earlier answer keeps the tags round its reasoning, which the model
        wrote as tokens, and which its template looks for to leave that reasoning out."""
        text = text.translate(self._breaks)
        for broken, tag in (self._markup | self._reasoning if role == "assistant" else self._markup).items():
            text = text.replace(broken, tag)
        return text

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        self._check_length([part for message in messages for part in message.parts if isinstance(part, str)])
        conversation = [
            {"role": message.role, "content": [self._content(part, message.role) for part in message.parts]}
            for message in messages
        ]
        try:
            text: str = self._tokenizer.apply_chat_template(
                conversation, chat_template=self._source, add_generation_prompt=True, tokenize=False, **variables
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"This model's chat template refuses the messages: {error}") from None
        return text

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenize rendered text. The tokenizer adds its own start token unless the template wrote one."""
        start = self._tokenizer.bos_token
        add_special_tokens &= not (start and text.startswith(start))
        ids = encode_in_windows(self._encode, text, self._check_count)
        return [*self._opening, *ids, *self._closing] if add_special_tokens else ids

    def _encode(self, text: str) -> list[int]:
        # Only the batch call releases the GIL.
        ids: list[int] = self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _check_length(self, texts: list[str]) -> None:
        if sum(map(len, texts)) <= max(WINDOW, SUSPECT_CHARACTERS * self._context):
            return
        count = 0
        for text in texts:
            for start in range(0, len(text), WINDOW):
                # Less a few for the cut, which may split a word.
                count += len(self._encode(self.escape(text[start : start + WINDOW]))) - (8 if start else 0)
                self._check_count(count)

    def _check_count(self, tokens: int) -> None:
        if tokens > self._context:
            raise InputError(f"The prompt is longer than the context of {self._context} tokens.")

    def _content(self, part: str | Item, role: str) -> dict[str, str]:
        return {"type": "text", "text": self.escape(part, role)} if isinstance(part, str) else {"type": part.modality}


def _is_control(token: dict[str, Any], template: str) -> bool:
    """Some checkpoints forget to mark a control token as special, so any tag counts that is not mere HTML."""
    text = token["content"]
    is_markup = HTML.fullmatch(text) and text not in template
    return bool(token["special"]) or (text.startswith("<") and text.endswith(">") and not is_markup)
