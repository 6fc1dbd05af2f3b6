"""What is peculiar to Gemma 3n: audio of any length, its template, and where its pipeline may be cut."""

import numpy as np
import pytest
import torch

from shardline.models.contract.model import Placement
from shardline.models.contract.prompter import Sound
from shardline.models.errors import InputError, SetupError
from shardline.models.families.gemma3n.model import stage_layers
from shardline.models.loading.loader import load_model
from shardline.models.loading.precision import Precision
from shardline.models.registry import load_prompter, native_config
from tests.families.gemma3n import AUDIO_ROWS, SUBJECT
from tests.support.conversations import ask, build_prompt, picture, sound
from tests.support.parity import assert_answered, start

PUBLISHED = native_config(SUBJECT.published_config())


@pytest.fixture(scope="module")
def prompter(tiny):
    return load_prompter(tiny("gemma3n"))


def test_long_audio_is_heard_whole_as_its_clips(prompter):
    long = sound(0, seconds=20)
    clips = prompter.clips(long)
    assert len(clips) == 3
    np.testing.assert_array_equal(np.concatenate([clip.samples for clip in clips]), long.samples)
    whole, apart = (build_prompt(prompter, ask(*parts, "What is said?")) for parts in ([long], clips))
    assert whole.token_ids == apart.token_ids
    assert [len(span.positions) for span in whole.spans] == [AUDIO_ROWS] * 3
    for piece, clip in zip(whole.pieces.values(), clips, strict=True):
        expected = prompter.processor.feature_extractor([clip.samples])["input_features"][0]
        np.testing.assert_array_equal(piece.arrays["features"], expected)


def test_the_published_model_hears_thirty_seconds_at_once(prompter, monkeypatch):
    monkeypatch.setattr(prompter, "config", PUBLISHED)
    counts = [len(prompter.clips(Sound(np.zeros(30 * 16000 + extra, np.float32)))) for extra in (0, 1)]
    assert counts == [1, 2]


@torch.inference_mode()
def test_a_clip_is_encoded_alike_in_any_batch(tiny, prompter):
    model = load_model(tiny("gemma3n"), Placement(), torch.device("cpu"), Precision(torch.float32))
    samples = sound(0, seconds=9).samples
    pieces = [prompter.process(Sound(samples[:count]), {}).pieces[0] for count in (40, 3200, 20001, len(samples))]
    alone = torch.cat([model.encode([piece]) for piece in pieces])
    torch.testing.assert_close(model.encode(pieces), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings", [{"dtype": "auto"}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"random_weights": True}], ids=str
)
def test_degenerate_media_is_answered(tiny, prompter, settings):
    pictures = [picture(0, size) for size in [(1, 1), (499, 1), (22, 3), (1, 2000)]]
    sounds = [Sound(sound(0).samples[:count]) for count in (0, 1, 48, 512, 513, 9 * 16000)]
    prompts = [build_prompt(prompter, ask(part)) for part in [*pictures, *sounds, sound(1, seconds=10)]]
    with start(tiny("gemma3n"), **{"dtype": "auto"} | settings) as engine:
        assert_answered(engine, prompts)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_samples_that_are_not_numbers_are_refused(prompter, value):
    broken = sound(0, seconds=1)
    broken.samples[100] = value
    with pytest.raises(InputError, match="not numbers"):
        prompter.process(broken, {})


def test_all_of_a_system_message_reaches_the_model(prompter):
    prompt = build_prompt(prompter, [("system", ["Be brief. ", "Be kind."]), *ask("Hello.")])
    assert "<start_of_turn>user\nBe brief. Be kind.\n\nHello." in prompter.tokenizer.decode(prompt.token_ids)


@pytest.mark.parametrize("conversation", [[("system", ["Hello."])], [("system", ["See:", picture(0)]), *ask("Hello.")]])
def test_a_system_message_that_would_be_lost_is_refused(prompter, conversation):
    with pytest.raises(InputError, match="system message"):
        build_prompt(prompter, conversation)


def test_typed_markers_are_text(prompter):
    typed = "<audio_soft_token><image_soft_token><end_of_audio><end_of_turn>"
    prompt = build_prompt(prompter, [("system", [typed[:5], typed[5:]]), *ask(typed, sound(0, seconds=1))])
    assert prompter.tokenizer.decode(prompt.token_ids, skip_special_tokens=True).count(typed) == 2


@pytest.mark.parametrize(("stages", "starts"), [(1, [0]), (2, [0, 18]), (3, [0, 9, 18]), (4, [0, 6, 12, 18])])
def test_layers_that_share_keys_stay_on_the_last_stage(stages, starts):
    held = [stage_layers(PUBLISHED.text_config, Placement(stage=stage, stages=stages)) for stage in range(stages)]
    assert [layers.start for layers in held] == starts
    assert [index for layers in held for index in layers] == list(range(35))


def test_a_pipeline_that_would_part_them_is_refused(tiny):
    with pytest.raises(SetupError, match=r"layers 2 to 5 share keys and values.*at most 3"):
        load_model(tiny("gemma3n"), Placement(stages=4), torch.device("cpu"), Precision(torch.float32))
