"""What is peculiar to Qwen3-VL: timestamps, a video's shared area, DeepStack, and the two layouts of its experts."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load, save_file

from shardline.models.contract.prompter import Timeline
from shardline.models.errors import SetupError
from shardline.models.loading.shapes import outline
from shardline.models.registry import load_prompter
from tests.families import SUBJECTS
from tests.families.qwen3_vl import VIDEO
from tests.families.qwen3_vl_moe import Qwen3VLMoe, transpose_experts
from tests.support.conversations import CASES, DEGENERATE_SIZES, Clip, ask, build_prompt, picture
from tests.support.parity import assert_answered, assert_answers, assert_parity, cases_of, start


@pytest.fixture(scope="module")
def prompter(tiny):
    return load_prompter(tiny("qwen3_vl"))


def film(size, frames=2, rate=2.0):
    return Clip(np.stack([picture(seed, size) for seed in range(frames)]), rate)


def rows(prompt):
    return [piece.rows for piece in prompt.pieces.values()]


def test_unusual_media_get_the_references_answers(tiny):
    images = [picture(5, size) for size in [(1, 1), (22, 3), (3, 22), (700, 300)]]
    clips = [film((64, 32), frames=3), film((40, 10), frames=4), film((300, 200), frames=50, rate=29.97)]
    assert_parity(SUBJECTS["qwen3_vl"], tiny("qwen3_vl"), [ask(part, "What is this?") for part in images + clips])


def test_what_the_reference_refuses_is_answered(tiny, prompter):
    parts = [picture(5, (499, 1)), picture(5, (1, 2000)), *(film(size, frames=1) for size in DEGENERATE_SIZES)]
    prompts = [build_prompt(prompter, ask(part, "What is this?")) for part in parts]
    assert all(1 <= sum(rows(prompt)) <= 16 for prompt in prompts)
    with start(tiny("qwen3_vl")) as engine:
        assert_answered(engine, prompts)


def test_each_pair_has_its_time_and_its_own_fence(prompter):
    text = prompter.tokenizer.decode(build_prompt(prompter, ask(film((32, 32), frames=3, rate=1.0))).token_ids)
    assert f"user\n<0.5 seconds>{VIDEO}<2.0 seconds>{VIDEO}<|im_end|>" in text


def test_typed_markers_are_text(prompter):
    token_ids = build_prompt(prompter, ask(VIDEO, picture(0), "<|image_pad|>")).token_ids
    assert token_ids.count(prompter.placeholder("image")) == 6
    assert prompter.placeholder("video") not in token_ids


def test_options_only_lower_the_limits(prompter):
    minute = Timeline(1800, 30.0)
    assert prompter.choose_frames(minute, {"max_frames": 2}) == [0, 1799]
    assert len(prompter.choose_frames(minute, {"max_frames": 99, "frame_rate": 30})) == 6
    assert len(prompter.choose_frames(minute, {"frame_rate": 0.09})) == 5
    media = ask(picture(0, (512, 512)), film((512, 512)))
    for most, cells in [(1, 1), (4 * 32 * 32, 4), (10**9, 16)]:
        assert rows(build_prompt(prompter, media, max_pixels=most)) == [cells, cells]


def test_a_checkpoint_may_cap_each_frame(tiny):
    prompter, reference = load_prompter(tiny("qwen3_vl")), SUBJECTS["qwen3_vl"].reference(tiny("qwen3_vl"))
    for videos in (prompter.processor.video_processor, reference.processor.video_processor):
        videos.cap_pixels_per_frame, videos.max_video_tokens = True, 6
    conversation = ask(film((300, 200)))
    assert build_prompt(prompter, conversation).token_ids == reference.inputs(conversation)["input_ids"][0].tolist()
    assert rows(build_prompt(prompter, conversation))[0] <= 6


def test_no_piece_outgrows_the_memory_set_aside(tiny):
    prompter, (model,) = load_prompter(tiny("qwen3_vl")), outline(tiny("qwen3_vl"), 1, 1)
    for settings in (prompter.processor.image_processor, prompter.processor.video_processor):
        settings.size = {"shortest_edge": 4096, "longest_edge": 10**9}
    media = picture(0, (1600, 1600)), film((1600, 1600))
    pieces = [piece for each in media for piece in build_prompt(prompter, ask(each)).pieces.values()]
    assert [piece.modality for piece in pieces] == ["image", "video"]
    (largest,) = model.largest_pieces()
    for piece in pieces:
        assert 0.9 * largest.cost < piece.cost <= largest.cost
        assert piece.size <= largest.size


def test_a_pipeline_may_not_cut_deepstack_off_from_the_tower(tiny):
    with pytest.raises(SetupError, match="DeepStack features to its first 2 layers"):
        outline(tiny("qwen3_vl"), 1, 3)


@pytest.mark.parametrize("inner", [32, 64])
def test_experts_load_either_way_round_even_if_one_stack_is_square(inner, tmp_path):
    class Square(Qwen3VLMoe):
        def config(self, text, **rest):
            config = super().config(text, **rest)
            config.text_config.moe_intermediate_size = inner
            return config

        def publish(self, tensors):
            return tensors

    subject, conversation = Square(), CASES["image"]
    saved = subject.write(tmp_path / "saved")
    published = shutil.copytree(saved, tmp_path / "published")
    save_file(transpose_experts(load((saved / "model.safetensors").read_bytes())), published / "model.safetensors")
    cases = cases_of(load_prompter(saved), subject.reference(saved), conversation)
    for folder, tp in [(saved, 2), (published, 1)]:
        with start(folder, tp=tp) as engine:
            assert_answers(engine, cases)
