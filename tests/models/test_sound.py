"""Long sounds are cut at pauses, and none of them is lost."""

import numpy as np
import pytest

from shardline.models.blocks.sound import split_at_pauses
from shardline.models.contract.prompter import Sound

RATE = 16000
LONGEST = 30 * RATE


def noise(count):
    return np.random.default_rng(0).uniform(-0.5, 0.5, count).astype(np.float32)


def split(samples):
    return [clip.samples for clip in split_at_pauses(Sound(samples), LONGEST, RATE)]


@pytest.mark.parametrize("count", [0, 1, LONGEST])
def test_a_sound_that_fits_stays_whole(count):
    (clip,) = split(noise(count))
    np.testing.assert_array_equal(clip, noise(count))


@pytest.mark.parametrize("count", [LONGEST + 1, 2 * LONGEST, 7 * LONGEST + 13])
@pytest.mark.parametrize("fade", [(0, 0), (1, 1), (1, 0), (0, 1)], ids=["silent", "steady", "fading", "swelling"])
def test_the_clips_are_the_sound(count, fade):
    samples = noise(count) * np.linspace(*fade, count, dtype=np.float32)
    clips = split(samples)
    np.testing.assert_array_equal(np.concatenate(clips), samples)
    assert all(RATE <= len(clip) <= LONGEST for clip in clips)


def test_cuts_fall_in_pauses_and_not_in_the_gaps_inside_words():
    samples, pauses = noise(100 * RATE), np.arange(3, 100, 7.3)
    for gap in range(0, len(samples), RATE):
        samples[gap : gap + RATE // 20] = 0
    for pause in pauses:
        samples[int(pause * RATE) : int((pause + 0.4) * RATE)] *= 0.02
    cuts = np.cumsum([len(clip) for clip in split(samples)])[:-1] / RATE
    assert len(cuts) >= 3
    assert all(((pauses < cut) & (cut < pauses + 0.4)).any() for cut in cuts)
