"""The gateway's half of a family: media becomes pieces, and messages become a prompt."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL.Image import Image

from shardline.models.contract.prompt import Indices, Item, Message, Modality, Piece, Prompt, Span
from shardline.models.contract.template import Template
from shardline.models.errors import InputError

Options = Mapping[str, Any]
"""Processor options that a request set, out of those in the family's `Prompter.options`."""


@dataclass
class Sound:
    samples: NDArray[np.float32]
    """Mono, at the family's `sample_rate`."""


@dataclass
class Timeline:
    """What a video's header says, from which a family chooses frames."""

    frame_count: int
    frame_rate: float


@dataclass
class Video:
    frames: NDArray[np.uint8]
    """The chosen frames as [frames, height, width, RGB]."""
    indices: list[int]
    timeline: Timeline


Decoded = Image | Sound | Video


class Prompter(ABC):
    """`process` runs in a media worker, once for each file. `prompt` runs in the gateway, once for each request."""

    takes: Mapping[Modality, int | None] = {"image": None}
    """The modalities that the family takes, each with the most items in a request, if there is a most."""
    options: ClassVar[frozenset[str]] = frozenset()
    """Which of `frame_rate`, `max_frames`, `max_pixels` and `tiling` a request may set."""
    sample_rate: ClassVar[int] = 16000

    def __init__(self, folder: Path, config: Any) -> None:
        self.config = config
        self.processor = self.load_processor(folder)
        self.tokenizer = self.processor.tokenizer
        self.template = Template(self.tokenizer, self.chat_template(), config.text_config.max_position_embeddings)

    def load_processor(self, folder: Path) -> Any:
        return transformers.AutoProcessor.from_pretrained(folder, config=self.config, trust_remote_code=False)

    def chat_template(self) -> str | None:
        template: str | None = self.processor.chat_template or self.tokenizer.chat_template
        return template

    def marker(self, modality: Modality) -> str:
        """What the chat template writes for one item."""
        return str(getattr(self.processor, f"{modality}_token"))

    def placeholder(self, modality: Modality) -> int:
        """The token whose embeddings a tower's replace."""
        return int(self.tokenizer.convert_tokens_to_ids(self.marker(modality)))

    def choose_frames(self, timeline: Timeline, options: Options) -> list[int]:
        """The frames of a video to decode, in ascending order. A family that takes video overrides this."""
        raise NotImplementedError

    def clips(self, sound: Sound) -> list[Sound]:
        """A sound in parts that are each short enough to transcribe in one request."""
        return [sound]

    def transcription(self, source: str | None, target: str | None) -> str:
        """The instruction to transcribe a clip, or with `target` to translate it. Languages go by English name."""
        if target:
            return f"Translate this audio{f' from {source}' if source else ''} into {target}."
        return f"Transcribe this audio{f' into {source}' if source else ''}."

    @abstractmethod
    def process(self, media: Decoded, options: Options) -> Item: ...

    def check_counts(self, modalities: Iterable[Modality]) -> None:
        for modality, count in Counter(modalities).items():
            most = self.takes.get(modality, 0)
            if most is not None and count > most:
                taken = ", ".join(kind if n is None else f"{kind} (at most {n})" for kind, n in self.takes.items())
                raise InputError(f"The request has {count} {modality} part(s), but this model takes text, {taken}.")

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        items = items_of(messages)
        token_ids = self.tokenize(messages)
        placeholders = [self.placeholder(modality) for modality in {item.modality for item in items}]
        return with_spans(Prompt(token_ids), items, np.flatnonzero(np.isin(token_ids, placeholders)))

    def tokenize(self, messages: Sequence[Message]) -> list[int]:
        """Render the template and expand each marker before tokenizing, since tokens may merge across the seams."""
        rest, expanded = self.template.render(messages), []
        for item in items_of(messages):
            before, found, rest = rest.partition(self.marker(item.modality))
            if not found:
                raise InputError(f"This model's chat template has no place for the {item.modality} where it was sent.")
            expanded += [before, item.text]
        return self.template.encode("".join([*expanded, rest]))


def items_of(messages: Sequence[Message]) -> list[Item]:
    return [part for message in messages for part in message.parts if isinstance(part, Item)]


def with_spans(prompt: Prompt, items: Sequence[Item], positions: Indices) -> Prompt:
    """Deal `positions` out to the items' pieces, in order."""
    keyed: list[tuple[bytes, Piece]] = [
        (item.digest + index.to_bytes(4, "big"), piece) for item in items for index, piece in enumerate(item.pieces)
    ]
    if len(positions) != (rows := sum(piece.rows for _, piece in keyed)):
        raise InputError(f"This model's chat template left {len(positions)} places for {rows} media embeddings.")
    start = 0
    for key, piece in keyed:
        prompt.spans.append(Span(key, positions[start : start + piece.rows], piece.cost))
        prompt.pieces[key] = piece
        start += piece.rows
    return prompt
