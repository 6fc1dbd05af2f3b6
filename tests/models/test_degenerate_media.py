"""Slivers and single frames get the reference's answers."""

import numpy as np
import pytest

from shardline.models.registry import load_prompter
from tests.families import SUBJECTS
from tests.support.conversations import DEGENERATE_SIZES, Clip, ask, build_prompt, clip, picture
from tests.support.parity import assert_parity


def compare(family, folder, parts):
    assert_parity(SUBJECTS[family], folder, [ask(part, "What is this?") for part in parts])


@pytest.mark.parametrize("family", ["hyperclovax", "llava", "smolvlm"])
def test_images(family, tiny):
    compare(family, tiny(family), [picture(5, size) for size in DEGENERATE_SIZES])


@pytest.mark.parametrize("family", ["hyperclovax", "smolvlm"])
def test_videos(family, tiny):
    compare(family, tiny(family), [clip(3, frames=1), Clip(clip(4, frames=2).frames, rate=60.0)])


@pytest.mark.parametrize("family", ["hyperclovax", "smolvlm"])
@pytest.mark.parametrize("size", DEGENERATE_SIZES)
def test_a_frame_keeps_its_colour_at_any_size(family, size, tiny):
    """A height of 1 or 3 must not be taken for the channels."""
    frames = np.full((1, size[1], size[0], 3), (10, 120, 250), np.uint8)
    (piece,) = build_prompt(load_prompter(tiny(family)), ask(Clip(frames, 2.0))).pieces.values()
    assert [np.unique(channel).tolist() for channel in piece.arrays["pixels"].reshape(3, -1)] == [[10], [120], [250]]
