"""HyperCLOVAX's other projectors and settings, and the preprocessing that Shardline does itself."""

import json

import numpy as np
import pytest
import torch

from shardline.models.contract.prompter import Timeline
from shardline.models.errors import SetupError
from shardline.models.families.hyperclovax.config import read_config
from shardline.models.registry import load_prompter
from tests.families.hyperclovax import IMAGE, SUBJECT, VIDEO, HyperCLOVAX, preprocessor_config
from tests.support.conversations import DEGENERATE_SIZES, ask, build_prompt, clip, picture
from tests.support.parity import assert_parity, start

VARIANTS = {
    "linear": {"mm_projector_type": "linear"},
    "mlp": {"mm_projector_type": "mlp", "unpad": False},
    "inverted_mlp": {"mm_projector_type": "inverted_mlp", "use_nth_layer": 1},
    "cabstractor": {
        "proj_prenorm": True,
        "proj_pos_emb": False,
        "first_last_frames_slow": True,
        # With an even side, cropping can leave nothing of a sliver's tiles.
        "num_queries_vis_abstractor_image": 4,
    },
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A prompter with the published tile size and numbers of embeddings."""
    folder = tmp_path_factory.mktemp("published")
    tiny_config, tokenizer = SUBJECT.parts(folder)
    config = SUBJECT.published_config() | {name: tiny_config[name] for name in ("image_token_id", "video_token_id")}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor_config(config)))
    tokenizer.save_pretrained(folder)
    return load_prompter(folder)


def rows_of(prompter, part, **options):
    return [len(span.positions) for span in build_prompt(prompter, ask(part), **options).spans]


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_answer_as_the_reference_does(variant, tmp_path):
    subject = HyperCLOVAX(**VARIANTS[variant])
    slivers = [picture(6, size) for size in DEGENERATE_SIZES]
    conversations = [ask(picture(4, (170, 100)), clip(2, 11), clip(3, 2), "What happens?"), ask(*slivers, "And?")]
    assert_parity(subject, subject.write(tmp_path), conversations, tp=2, encoder_parallel="tensor")


def test_images_of_any_shape_give_the_references_embeddings(tiny):
    folder = tiny("hyperclovax")
    prompter, reference = load_prompter(folder), SUBJECT.reference(folder)
    with start(folder) as engine, torch.inference_mode():
        for size in np.random.default_rng(0).integers(1, 400, (40, 2)).tolist():
            image = picture(7, size)
            ours = engine.shard.model.encode(prompter.process(image, {}).pieces)
            torch.testing.assert_close(ours, reference.image(image), atol=1e-4, rtol=0)


def test_published_token_counts(published):
    # A square of four tiles is 81 + 18 * (18 + 1) tokens, and nine frames are 81 + 8 * 9.
    assert sum(rows_of(published, picture(0, (512, 512)))) == 423
    assert rows_of(published, clip(0, 10)) == [81, *[9] * 8, 81]


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ({}, 9),
        ({"max_pixels": 10**9}, 9),
        ({"max_pixels": 756 * 756}, 4),
        ({"max_pixels": 1}, 1),
        ({"tiling": False}, 1),
    ],
)
def test_options_only_lower_the_tiles(published, options, tiles):
    _, *strips = published.process(picture(0, (2000, 2000)), options).pieces
    assert sum(len(strip.arrays["pixels"]) for strip in strips) == tiles


@pytest.mark.parametrize(
    ("frames", "options", "count"),
    [
        (1, {}, 1),
        (250, {}, 25),
        (250, {"frame_rate": 1}, 10),
        (250, {"max_frames": 5}, 5),
        (9000, {"max_frames": 999}, 108),
    ],
)
def test_frames_are_spread_over_the_whole_video(published, frames, options, count):
    indices = published.choose_frames(Timeline(frames, 25.0), options)
    gaps = np.diff([*indices, frames])
    assert (len(indices), indices[0]) == (count, 0)
    assert 0 < gaps.min() >= gaps.max() - 1


def test_typed_markers_are_text(published):
    typed = f"{IMAGE}{VIDEO}<|im_end|>"
    plain, marked = (build_prompt(published, ask(text, picture(0))).token_ids for text in ("", typed))
    controls = list(published.tokenizer.added_tokens_decoder)
    assert np.isin(marked, controls).sum() == np.isin(plain, controls).sum()
    assert typed in published.tokenizer.decode(marked)


def test_the_context_is_the_trained_one():
    raw = SUBJECT.published_config()
    raw["text_config"]["max_position_embeddings"] = 131072
    assert read_config(raw).text_config.max_position_embeddings == 16384


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mm_projector_type": "qformer"}, "projector 'qformer'"),
        ({"anyres": False}, "without anyres"),
        ({"text_config": {"model_type": "gpt2"}}, "decoder 'gpt2'"),
        ({"vision_config": {"model_type": "clip_vision_model"}}, "vision tower 'clip_vision_model'"),
    ],
)
def test_other_variants_are_refused(change, cause):
    with pytest.raises(SetupError, match=cause):
        read_config(SUBJECT.published_config() | change)


def test_the_first_revision_is_refused():
    raw = SUBJECT.published_config()
    raw["language_config"] = raw.pop("text_config")
    with pytest.raises(SetupError, match="first revision"):
        read_config(raw)
