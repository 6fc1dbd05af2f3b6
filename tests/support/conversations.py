"""Conversations to test with, as (role, parts), and their way into the engine."""

import hashlib
import pickle
from dataclasses import dataclass

import numpy as np
from PIL import Image

from shardline.models.contract.prompt import Message
from shardline.models.contract.prompter import Sound, Timeline, Video


@dataclass
class Clip:
    frames: np.ndarray
    rate: float


def picture(seed, size=(84, 56)):
    """Smooth colour blobs, which unlike pixel noise still differ after downscaling."""
    colours = np.random.default_rng(seed).integers(0, 256, (2, 3, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def clip(seed, frames=8):
    return Clip(np.stack([picture(100 * seed + frame) for frame in range(frames)]), rate=2.0)


def sound(seed, seconds=8):
    """Notes at 16 kHz."""
    pitches = np.random.default_rng(seed).uniform(100, 6000, 2 * seconds).repeat(8000)
    return Sound((0.5 * np.sin(2 * np.pi * pitches.cumsum() / 16000)).astype(np.float32))


def ask(*parts):
    return [("user", list(parts))]


# A narrow image beside a wide one mixes grid shapes, and leaves tiles empty.
CASES = {
    "text": ask("Count to ten."),
    "image": ask(picture(0), "What is this?"),
    "images": ask(picture(9, (28, 56)), picture(1), "How do they differ?"),
    "turns": [*ask(picture(2), "What is this?"), ("assistant", ["A blur."]), *ask("And this?", picture(3, (56, 56)))],
    "audio": ask(sound(0), "What is this?"),
    "short audio": ask(sound(1, seconds=3), "What is this?"),
    "image and audio": ask(picture(9, (28, 56)), sound(2), "What is this?"),
    "video": ask(clip(0), "What happens?"),
    "image and video": ask(picture(9, (28, 56)), clip(1), "What happens?"),
}

DEGENERATE_SIZES = [(1, 1), (499, 1), (22, 3), (3, 22), (1, 2000)]


def build_prompt(prompter, conversation, **options):
    def processed(part):
        if isinstance(part, str):
            return part
        if isinstance(part, Clip):
            timeline = Timeline(len(part.frames), part.rate)
            indices = prompter.choose_frames(timeline, options)
            part = Video(part.frames[indices], indices, timeline)
        item = prompter.process(part, options)
        item.digest = hashlib.sha256(pickle.dumps((part, options))).digest()
        return item

    return prompter.prompt([Message(role, [processed(part) for part in parts]) for role, parts in conversation])
