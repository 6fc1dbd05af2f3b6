"""What is peculiar to Mllama: its cross-attention memory, and its published template's habits."""

import shutil
from functools import partial

import pytest
import torch

from shardline.models.contract.model import Placement
from shardline.models.loading.loader import build
from shardline.models.registry import identify, load_prompter
from shardline.workers.requests import Request, Sampling
from tests.families.mllama import SUBJECT
from tests.support.conversations import CASES, ask, build_prompt, picture
from tests.support.parity import assert_answers, cases_of, start


@pytest.fixture(scope="module")
def prompter(tiny):
    return load_prompter(tiny("mllama"))


@pytest.fixture(scope="module")
def cases(prompter, tiny):
    return partial(cases_of, prompter, SUBJECT.reference(tiny("mllama")))


def test_degenerate_images_are_answered(tiny, cases):
    sizes = [(1, 1), (499, 1), (22, 3), (1, 2000)]
    with start(tiny("mllama")) as engine:
        assert_answers(engine, cases(*(ask(picture(0, size), "What is this?") for size in sizes)))


def test_equal_text_shares_no_prefix_across_images(tiny, cases):
    """Even the tokens before an image depend on it."""
    text = "Here is a preamble that fills more than one block of the cache."
    with start(tiny("mllama")) as engine:
        for case in cases(ask(text), ask(text, picture(0)), ask(text, picture(1))):
            assert assert_answers(engine, [case])[0][0].cached_tokens == 0


def test_stages_with_one_kind_of_layer(tiny, cases):
    with start(tiny("mllama"), pp=4) as engine:
        assert_answers(engine, cases(CASES["text"], CASES["turns"]))


def test_only_stages_with_cross_layers_hold_the_tower(tiny):
    stages = [build(*identify(tiny("mllama")), Placement(stage=n, stages=4), torch.float32) for n in range(4)]
    assert [hasattr(stage, "tower") for stage in stages] == [True, False, True, False]
    assert [stage.cache_spec.layers for stage in stages] == [1, 1, 1, 1]


def test_a_step_writes_no_more_memory_than_its_budget(prompter, tiny):
    prompt = build_prompt(prompter, CASES["image"])
    with start(tiny("mllama"), step_patches=2 * prompt.cross_length) as engine:
        for index in range(5):
            engine.scheduler.add(Request(index, prompt, Sampling(max_tokens=8)))
        plans = [engine.scheduler.plan() for _ in range(3)]
    assert [len(plan.admissions) for plan in plans] == [2, 2, 1]
    assert [len(plan.encode) for plan in plans] == [1, 0, 0]


def test_the_largest_piece_encodes(tiny):
    with start(tiny("mllama")) as engine, torch.inference_mode():
        model = engine.shard.model
        (piece,) = model.largest_pieces()
        assert model.encode([piece]).shape == (piece.rows, model.media_width)


def test_without_tiling_an_image_is_one_tile(prompter):
    tiled, whole = (prompter.process(picture(0), {"tiling": tiling}).pieces[0].arrays for tiling in (True, False))
    assert (len(tiled["pixels"]), len(whole["pixels"]), whole["arrangement"].item()) == (4, 1, 1)


def test_a_typed_image_token_is_text(prompter):
    prompt = build_prompt(prompter, ask("<|image|>", picture(0), "<|image|>"))
    assert prompt.token_ids.count(prompter.placeholder("image")) == 1
    assert prompter.tokenizer.decode(prompt.token_ids).count("<|image|>") == 3


def test_the_template_gets_a_system_message_as_a_string(tiny, tmp_path):
    shutil.copytree(tiny("mllama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content | trim }}/{{ messages[1].content[0].text }}")
    prompter = load_prompter(tmp_path)
    prompt = build_prompt(prompter, [("system", ["Be ", "brief. "]), *ask("Why?")])
    assert prompter.tokenizer.decode(prompt.token_ids[1:]) == "Be brief./Why?"
