"""The four workloads. Every image and prompt is distinct, so only `chat` gains from a cache."""

import io
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageFilter

from shardline.models.errors import SetupError

Messages = list[dict[str, Any]]

SIDE = 512
QUESTIONS = ["Describe this picture.", "What colours stand out?", "Where might it have been taken?", "Give it a title."]
EARLIER_ANSWER = (
    "The picture shows an outdoor scene in soft daylight, with one large subject near the middle, several smaller "
    "shapes behind it, and a blurred background whose colours run from warm brown to pale blue."
)
TOPICS = [
    "a lighthouse",
    "a beekeeper",
    "an old train",
    "a desert well",
    "a chess game",
    "a lost kite",
    "a night market",
]


@dataclass
class Workload:
    name: str
    tokens: int
    clients: list[list[Messages]]
    """Each client's requests, which it sends one after the other."""


class Inputs:
    def __init__(self, seed: int | None = None, photographs: Path | None = None) -> None:
        self._random = random.Random(seed)
        suffixes = Image.registered_extensions()
        self._photographs = (
            sorted(p for p in photographs.iterdir() if p.suffix.lower() in suffixes) if photographs else []
        )
        if photographs and not self._photographs:
            raise SetupError(f"{photographs} holds no images.")

    def image(self) -> bytes:
        """A JPEG: a random crop of a photograph if there are any, and otherwise blurred noise of a like file size."""
        if self._photographs:
            source = Image.open(self._random.choice(self._photographs)).convert("RGB")
            side = min(source.size) * self._random.uniform(0.6, 0.95)
            left, top = (self._random.uniform(0, length - side) for length in source.size)
            image = source.resize((SIDE, SIDE), box=(left, top, left + side, top + side))
        else:
            noise = Image.frombytes("RGB", (64, 64), self._random.randbytes(3 * 64 * 64))
            image = noise.resize((SIDE, SIDE)).filter(ImageFilter.GaussianBlur(2))
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=90)
        return buffer.getvalue()

    def story(self) -> Messages:
        text = f"Story {self._random.randrange(10**6)}: write at length about {self._random.choice(TOPICS)}."
        return [{"role": "user", "content": [text]}]

    def conversation(self, turns: int) -> list[Messages]:
        """Each turn repeats the ones before, with fixed answers, so that every server reads the same prompts."""
        messages: Messages = [{"role": "user", "content": [{"image": self.image()}, QUESTIONS[0]]}]
        for question in QUESTIONS[1:turns]:
            messages += [{"role": "assistant", "content": [EARLIER_ANSWER]}, {"role": "user", "content": [question]}]
        return [messages[: 2 * turn + 1] for turn in range(turns)]


def build(name: str, inputs: Inputs, clients: int | None = None) -> Workload:
    match name:
        case "single":
            return Workload(name, 128, [[inputs.conversation(1)[0] for _ in range(3)] for _ in range(clients or 1)])
        case "caption":
            return Workload(name, 64, [inputs.conversation(1) for _ in range(clients or 16)])
        case "chat":
            return Workload(name, 48, [inputs.conversation(4) for _ in range(clients or 8)])
        case _:
            return Workload(name, 192, [[inputs.story()] for _ in range(clients or 16)])


def warm_up(inputs: Inputs) -> Workload:
    return Workload("warm-up", 8, [inputs.conversation(1), inputs.conversation(1), [inputs.story()]])
