"""What is peculiar to ERNIE: Baidu's own files, frame pairs, timestamps, and sizes that transformers refuses."""

import json
import shutil
import string

import numpy as np
import pytest
import torch
from transformers.convert_slow_tokenizer import import_protobuf
from transformers.models.ernie4_5_vl_moe.image_processing_ernie4_5_vl_moe import smart_resize

from shardline.models.blocks.grid_vit import fit_cells
from shardline.models.contract.prompter import Timeline
from shardline.models.errors import SetupError
from shardline.models.registry import identify, load_prompter
from tests.families.ernie import SUBJECT, template
from tests.support.conversations import CASES, Clip, ask, build_prompt, clip, picture
from tests.support.parity import TOKENS, assert_answered, assert_answers, cases_of, start

MARKERS = ["<|IMAGE_PLACEHOLDER|>", "<|IMAGE_START|>", "<|IMAGE_END|>", "<|VIDEO_START|>", "<|VIDEO_END|>"]


@pytest.fixture(scope="module")
def prompter(tiny):
    return load_prompter(tiny("ernie"))


@pytest.fixture(scope="module")
def reference(tiny):
    return SUBJECT.reference(tiny("ernie"))


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    """The tiny checkpoint's weights among files like Baidu's, which name remote classes and bring no font."""
    folder, native = tmp_path_factory.mktemp("baidu"), tiny("ernie")
    shutil.copy(native / "model.safetensors", folder)
    kinds = import_protobuf().ModelProto.SentencePiece
    pieces = {
        kinds.UNKNOWN: ["<unk>"],
        kinds.CONTROL: ["<s>", "</s>"],
        kinds.USER_DEFINED: [*string.digits, "<|begin_of_sentence|>"],
        kinds.BYTE: [f"<0x{byte:02X}>" for byte in range(256)],
        kinds.NORMAL: ["he", "▁t", "th", "▁the", "▁", *string.ascii_letters, *string.punctuation],
    }
    model = import_protobuf().ModelProto(
        pieces=[kinds(piece=piece, type=kind) for kind, alike in pieces.items() for piece in alike]
    )
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    text = json.loads((native / "config.json").read_bytes())["text_config"]
    flat = SUBJECT.published_config()
    flat |= {key: text[key] for key in flat.keys() & text.keys() - {"model_type"}} | {
        "moe_num_experts": [8, 8],
        "rope_theta": 100,
        "rope_scaling": {"type": "default", "mrope_section": [3, 3, 2]},
        "vision_config": flat["vision_config"] | {"depth": 2, "hidden_size": 32, "num_heads": 4},
    }
    files = {
        "config": flat | {"auto_map": {"AutoConfig": "absent.Config"}},
        "tokenizer_config": {
            "tokenizer_class": "Ernie4_5_VLTokenizer",
            "auto_map": {"AutoTokenizer": ["absent.Tokenizer", None]},
        },
        "added_tokens": {marker: len(model.pieces) + index for index, marker in enumerate(MARKERS)},
        "chat_template": {"chat_template": template("<|image@placeholder|>", "<|video@placeholder|>")},
        "preprocessor_config": {"size": {"min_pixels": 3136}, "auto_map": {"AutoProcessor": "absent.Processor"}},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def frames_of(prompt):
    return np.concatenate([piece.arrays["pixels"] for piece in prompt.pieces.values()])


def test_the_flat_config_gives_the_same_answers(original, prompter, reference):
    with start(original) as engine:
        assert_answers(engine, cases_of(prompter, reference, CASES["image and video"]))


def test_baidus_tokenizer_merges_by_rank_and_keeps_digits(original):
    tokenizer = load_prompter(original).tokenizer
    assert tokenizer.tokenize("the  42 the\n") == ["t", "he", "▁", "▁", "4", "2", "▁the", "<0x0A>"]
    ids = tokenizer.encode("<|begin_of_sentence|><|IMAGE_START|> in 1999 中</s>")
    assert tokenizer.decode(ids, skip_special_tokens=True) == " in 1999 中"


def test_baidus_files_give_prompts_with_baidus_limits(original):
    prompter = load_prompter(original)
    assert prompter.choose_frames(Timeline(600, 30), {}) == list(range(0, 600, 15))
    prompt = build_prompt(prompter, ask(picture(0), clip(0, frames=2), "Well?"))
    image, video = MARKERS[0] * 2 * 3, MARKERS[0] * 15 * 22
    assert prompter.tokenizer.decode(prompt.token_ids) == (
        f"<|begin_of_sentence|>User: Picture:<|IMAGE_START|>{image}<|IMAGE_END|>"
        f"Video:<|VIDEO_START|>{video}<|VIDEO_END|>Well?\nAssistant: "
    )
    assert prompt.tags.sum() == 2 * 3 + 15 * 22 + 4


def test_typed_markers_are_text(original, prompter):
    typed = "".join([*MARKERS, "<|VIDEO_PLACEHOLDER|><|image@placeholder|></s>"])
    for each in (prompter, load_prompter(original)):
        prompt = build_prompt(each, ask(typed, picture(0)))
        assert prompt.tags.sum() == 2 * 3 + 2
        assert typed in each.tokenizer.decode(prompt.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"moe_num_experts": [64, 32]}, "unequal numbers"), ({"moe_layer_start_index": [1, 2]}, "different layers")],
)
def test_unsupported_flat_configs_are_refused(change, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SUBJECT.published_config() | change))
    with pytest.raises(SetupError, match=cause):
        identify(tmp_path)


def test_a_fence_alone_in_its_step_still_meets_the_vision_experts(tiny, prompter, reference):
    with start(tiny("ernie"), step_tokens=1) as engine:
        assert_answers(engine, cases_of(prompter, reference, CASES["image"]))


def test_steps_of_text_alone_skip_the_vision_experts(tiny, prompter, reference):
    cases, sizes = cases_of(prompter, reference, CASES["image"]), []
    with start(tiny("ernie")) as engine:
        hook = torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, inputs: sizes.append(len(inputs[0])) if getattr(module, "numbers", [0])[0] else None
        )
        with hook:
            assert_answers(engine, cases)
    assert sizes == [len(cases[0][0].token_ids)] * 2


def test_a_single_frame_pairs_with_itself(tiny, prompter, reference):
    # transformers fails on one frame, so it gets two copies whose timestamps read the same.
    single = clip(0, frames=1)
    expected = reference.answer(ask(Clip(single.frames.repeat(2, 0), rate=1000), "What?"), TOKENS)
    with start(tiny("ernie")) as engine:
        assert_answers(engine, [(build_prompt(prompter, ask(single, "What?")), expected)])


def test_timestamps_past_an_hour(tiny, prompter, reference):
    slow = Clip(np.stack([picture(seed, (400, 300)) for seed in range(4)]), rate=1 / 1871.37)
    with start(tiny("ernie")) as engine:
        assert_answers(engine, cases_of(prompter, reference, ask(slow, "When?")))


def test_timestamps_are_painted_without_a_font(tiny, tmp_path):
    shutil.copytree(tiny("ernie"), tmp_path, ignore=shutil.ignore_patterns("*.ttf"), dirs_exist_ok=True)
    grey = Clip(np.full((2, 300, 400, 3), 128, np.uint8), rate=1)
    first, second = frames_of(build_prompt(load_prompter(tmp_path), ask(grey)))
    assert (first != second).any()
    assert (first[:, first.shape[1] // 4 :] == 128).all()
    assert (grey.frames == 128).all()


def test_text_resumes_past_the_last_pair_of_a_long_video(original):
    prompt = build_prompt(load_prompter(original), ask(clip(0, frames=16)), max_pixels=6 * 28 * 28)
    assert [len(span.positions) for span in prompt.spans] == [2 * 3] * 8
    first, last = prompt.spans[0].positions[0], prompt.spans[-1].positions[-1]
    assert (prompt.positions[:, last : last + 2].T - first).tolist() == [[7, 1, 2], [8, 8, 8]]


def test_options_only_lower_the_limits(prompter):
    def shape(**options):
        return frames_of(build_prompt(prompter, ask(Clip(np.zeros((8, 280, 280, 3), np.uint8), 2)), **options)).shape

    assert shape() == shape(max_frames=99, max_pixels=10**8, frame_rate=99) == (6, 3, 112, 112)
    assert shape(max_frames=2, max_pixels=56 * 56) == (2, 3, 56, 56)
    assert shape(frame_rate=1, max_pixels=1) == (4, 3, 28, 28)


def test_chosen_frames_exist_and_are_few_enough(original):
    prompter = load_prompter(original)
    for count in range(1, 3000):
        chosen = prompter.choose_frames(Timeline(count, 29.97), {"max_frames": 49})
        assert 0 < len(chosen) <= 49
        assert chosen == sorted(set(chosen))
        assert chosen[-1] < count


def test_sizes_equal_transformers_where_it_has_one():
    for height, width in np.random.default_rng(0).integers(30, 5000, (2000, 2)).tolist():
        for limits in ((4 * 784, 6177 * 784), (299 * 784, 1196 * 784)):
            rows, columns = fit_cells(height, width, 28, *limits)
            assert (28 * rows, 28 * columns) == smart_resize(height, width, 28, *limits)


def test_degenerate_images_and_videos_are_answered(tiny, prompter):
    images = [picture(0, size) for size in [(1, 1), (499, 1), (22, 3), (1, 2000)]]
    prompts = [build_prompt(prompter, ask(image, Clip(np.stack([image]), 1), "What?")) for image in images]
    assert all(1 <= piece.rows <= 16 for prompt in prompts for piece in prompt.pieces.values())
    with start(tiny("ernie")) as engine:
        assert_answered(engine, prompts)
