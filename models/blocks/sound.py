"""Cuts a long sound into clips where a speaker is least likely to be in the middle of a word."""

import numpy as np
from numpy.typing import NDArray

from shardline.models.contract.prompter import Sound

# Longer than the silence inside a word, before a "p" or a "t".
PAUSE_SECONDS = 0.2
# A model that is given a scrap of sound makes words up.
LAST_CLIP_SECONDS = 1


def split_at_pauses(sound: Sound, longest: int, rate: int) -> list[Sound]:
    """Clips of at most `longest` samples that, end to end, are the sound. `longest` is three seconds or more."""
    clips, rest = [], sound.samples
    while len(rest) > longest:
        start, end = longest * 2 // 3, min(longest, len(rest) - LAST_CLIP_SECONDS * rate)
        cut = start + _quietest(rest[start : max(end, start + 1)], int(PAUSE_SECONDS * rate))
        clips.append(Sound(rest[:cut]))
        rest = rest[cut:]
    return [*clips, Sound(rest)]


def _quietest(samples: NDArray[np.float32], length: int) -> int:
    """The middle of the stretch of this length that has the least energy."""
    length = min(length, len(samples))
    energy = np.concatenate([[0], np.square(samples, dtype=np.float64).cumsum()])
    return int((energy[length:] - energy[:-length]).argmin()) + length // 2
