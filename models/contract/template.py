"""Chat templates and tokenizing, such that what a user types is always text and never a control token."""

import json
import re
from collections.abc import Sequence
from typing import Any

import jinja2
from tokenizers import Tokenizer

from shardline.models.contract.prompt import Item, Message
from shardline.models.errors import InputError, SetupError

# Unicode noncharacters, which are reserved for a program's internal use.
BREAK = "\ufdd0\ufdef\ufdd7"
# Some vocabularies have a token for each of these, and their models read web pages in those tokens.
HTML = re.compile(
    r"</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|sub|sup"
    r"|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


class Template:
    """Special tokens are matched before a tokenizer normalises its input. So a `BREAK` goes into users' text wherever
    one could begin, and a normaliser takes it out again: the match fails, and the text tokenizes as if untouched."""

    def __init__(self, tokenizer: Any, source: str | None) -> None:
        if not source:
            raise SetupError("The checkpoint has no chat template; add a chat_template.jinja to its folder.")
        self._tokenizer = tokenizer
        self._source = source
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        controls = [token for token in spec["added_tokens"] if _is_control(token, source)]
        for token in controls:
            token["normalized"] = False
        self._breaks = {ord(token["content"][0]): token["content"][0] + BREAK for token in controls}
        ordinary = {token["content"] for token in spec["added_tokens"]} - {token["content"] for token in controls}
        self._markup = {tag.translate(self._breaks): tag for tag in ordinary if HTML.fullmatch(tag)}
        mend = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [mend, *filter(None, [spec["normalizer"]])]}
        self._encoder = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))

    def escape(self, text: str) -> str:
        text = text.translate(self._breaks)
        for broken, tag in self._markup.items():
            text = text.replace(broken, tag)
        return text

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        conversation = [
            {"role": message.role, "content": [self._content(part) for part in message.parts]} for message in messages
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
        # Only the batch call releases the GIL.
        ids: list[int] = self._encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def _content(self, part: str | Item) -> dict[str, str]:
        return {"type": "text", "text": self.escape(part)} if isinstance(part, str) else {"type": part.modality}


def _is_control(token: dict[str, Any], template: str) -> bool:
    """Some checkpoints forget to mark a control token as special, so any tag counts that is not mere HTML."""
    text = token["content"]
    is_markup = HTML.fullmatch(text) and text not in template
    return bool(token["special"]) or (text.startswith("<") and text.endswith(">") and not is_markup)
