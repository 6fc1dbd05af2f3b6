"""SmolVLM2's video, and SmolVLM's lack of it."""

import numpy as np
import pytest
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

from shardline.models.contract.prompter import Timeline
from shardline.models.errors import InputError
from shardline.models.loading.hub import locate
from shardline.models.registry import load_prompter
from tests.families.smolvlm import SUBJECT
from tests.support.conversations import DEGENERATE_SIZES, Clip, ask, build_prompt, clip, picture
from tests.support.parity import TOKENS, assert_answers, start


@pytest.fixture(scope="module")
def prompter(tiny):
    return load_prompter(tiny("smolvlm"))


@pytest.mark.parametrize(
    ("options", "frames"),
    [({}, [0, 33, 66, 99]), ({"max_frames": 1}, [25]), ({"max_frames": 9, "frame_rate": 9}, [0, 33, 66, 99])],
)
def test_options_only_lower_the_most_frames(prompter, options, frames):
    assert prompter.choose_frames(Timeline(100, 25.0), options) == frames


def test_a_lower_frame_rate_takes_fewer_frames(prompter):
    assert len(prompter.choose_frames(Timeline(100, 25.0), {"frame_rate": 0.5})) == 2


def test_a_typed_video_marker_is_text(prompter):
    text = prompter.tokenizer.decode(build_prompt(prompter, ask("<video> first", clip(0))).token_ids)
    assert "User: <video> firstYou are provided" in text


def test_a_template_without_video_still_serves_the_other_requests(tmp_path):
    folder = SUBJECT.write(tmp_path)
    (folder / "chat_template.jinja").write_text("Own: {{ messages[0].content[0].text }}\n")
    prompter = load_prompter(folder)
    assert prompter.tokenizer.decode(build_prompt(prompter, ask("Hello")).token_ids) == "Own: Hello"
    assert len(build_prompt(prompter, ask(clip(0), "Hello")).spans) == 4


@pytest.mark.weights
def test_the_first_smolvlm_takes_slivers_but_no_video(smolvlm):
    prompter = load_prompter(smolvlm)
    with pytest.raises(InputError, match=r"1 video part\(s\), but this model takes text, image\."):
        prompter.check_counts(["image", "video"])
    for size in DEGENERATE_SIZES:
        pieces = build_prompt(prompter, ask(picture(0, size))).pieces.values()
        assert {piece.arrays["pixels"].shape for piece in pieces} == {(3, 512, 512)}


@pytest.mark.weights
def test_video_on_real_weights():
    folder = locate("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    frames = np.full((4, 120, 160, 3), 255, np.uint8)
    for index, frame in enumerate(frames):
        frame[40:80, 10 + 30 * index : 50 + 30 * index] = 255, 0, 0
    conversation = ask(Clip(frames, rate=2.0), "What colour is the square?")
    prompter, reference = load_prompter(folder), SUBJECT.reference(folder)
    reference.processor.chat_template = DEFAULT_CHAT_TEMPLATE  # As the processor chooses, given a video.
    prompt, expected = build_prompt(prompter, conversation), reference.answer(conversation, TOKENS)
    assert prompt.token_ids == expected.prompt
    assert len(prompt.spans) == 2
    assert "red" in prompter.tokenizer.decode(expected.tokens).lower()
    with start(folder) as engine:
        assert_answers(engine, [(prompt, expected)])

    mixed = ask(picture(0, (512, 100)), *conversation[0][1])
    assert build_prompt(prompter, mixed).token_ids == reference.inputs(mixed)["input_ids"][0].tolist()
