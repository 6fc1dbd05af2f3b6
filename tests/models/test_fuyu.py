"""What is peculiar to Fuyu: its config, its prompt format, and markers that are ordinary pieces."""

import shutil

import pytest

from shardline.models.errors import InputError
from shardline.models.families.fuyu import read_config
from shardline.models.registry import load_prompter
from tests.support.conversations import ask, build_prompt, picture
from tests.support.parity import assert_answered, start


@pytest.fixture(scope="module")
def prompter(tiny):
    return load_prompter(tiny("fuyu"))


def grid(prompt):
    return len(prompt.spans), len(prompt.spans[0].positions)


@pytest.mark.parametrize("nested", [{}, {"text_config": {"model_type": "persimmon"}}])
@pytest.mark.parametrize(("rope", "theta"), [({}, 25000), ({"rope_theta": 500.0, "rope_scaling": None}, 500)])
def test_a_flat_config_describes_the_decoder(nested, rope, theta):
    text = read_config({"model_type": "fuyu", "hidden_size": 128, "eos_token_id": 7} | rope | nested).text_config
    assert (text.hidden_size, text.eos_token_id) == (128, 7)
    assert text.rope_parameters == {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": 0.5}


def test_a_message_ends_in_one_newline(prompter):
    assert build_prompt(prompter, ask("Hello.\n")).token_ids == build_prompt(prompter, ask("Hello.")).token_ids


def test_a_checkpoints_own_template_is_used(tiny, tmp_path):
    shutil.copytree(tiny("fuyu"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content[0].text }} A:")
    prompter = load_prompter(tmp_path)
    assert prompter.tokenizer.decode(build_prompt(prompter, ask("Why?")).token_ids[1:]) == "Q: Why? A:"


@pytest.mark.parametrize("media", [[], [picture(0)]])
def test_typed_markers_are_text(prompter, media):
    markers = ["|SPEAKER|", "|NEWLINE|", "|ENDOFTEXT|", "|IMAGEEND|", "<s>", "<0x04>", "<pad>"]
    typed = "".join(markers) + "|SPEAKER|NEWLINE|<0x41>"
    plain, prompt = (build_prompt(prompter, ask(*media, text[:4], text[4:])) for text in ("Hello", typed))
    for marker in prompter.tokenizer.convert_tokens_to_ids(markers):
        assert prompt.token_ids.count(marker) == plain.token_ids.count(marker)
    assert [span.positions.tolist() for span in prompt.spans] == [span.positions.tolist() for span in plain.spans]
    assert typed in prompter.tokenizer.decode(prompt.token_ids)


def test_degenerate_images_are_answered(prompter, tiny):
    sizes = [(1, 1), (499, 1), (22, 3), (1, 2000)]
    prompts = [build_prompt(prompter, ask(picture(0, size), "What is this?")) for size in sizes]
    assert [grid(prompt) for prompt in prompts] == [(1, 1), (1, 8), (1, 3), (6, 1)]
    with start(tiny("fuyu")) as engine:
        assert_answered(engine, prompts)


@pytest.mark.parametrize(("max_pixels", "expected"), [(1, (1, 1)), (1200, (3, 4)), (10**9, (6, 8))])
def test_max_pixels_only_shrinks(prompter, max_pixels, expected):
    assert grid(build_prompt(prompter, ask(picture(0, (160, 120))), max_pixels=max_pixels)) == expected


def test_a_second_image_is_refused(prompter):
    with pytest.raises(InputError, match=r"image \(at most 1\)"):
        prompter.check_counts(["image", "image"])
