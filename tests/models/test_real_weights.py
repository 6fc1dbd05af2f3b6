"""SmolVLM-256M-Instruct as it is published."""

import numpy as np
import pytest
import skimage.data
from PIL import Image

from shardline.models.registry import load_prompter
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.settings import EngineSettings
from tests.support.agreement import agreement, float32_answers, one_tile, photo_prompts
from tests.support.conversations import ask, build_prompt
from tests.support.subject import Reference

pytestmark = pytest.mark.weights

TOKENS = 16


@pytest.fixture(scope="module")
def cases(smolvlm):
    """Prompts with transformers' answers. A tile takes seconds, so images are kept to two tiles and a thumbnail."""
    prompter, reference = load_prompter(smolvlm), Reference(smolvlm)
    cat, coffee = (Image.fromarray(photo) for photo in (skimage.data.chelsea(), skimage.data.coffee()))
    conversations = {
        True: [ask("What is the capital of France?"), ask(cat.resize((600, 280)), "Describe this.")],
        False: [
            ask(cat, coffee, "How do these differ?"),
            [*ask(coffee, "What is this?"), ("assistant", ["A cup of coffee."]), *ask("What lies beside it?")],
        ],
    }
    found = []
    for tiling, each in conversations.items():
        for images in (prompter.processor.image_processor, reference.processor.image_processor):
            images.size, images.do_image_splitting = {"longest_edge": 1024}, tiling
        found += [(build_prompt(prompter, one), reference.answer(one, TOKENS)) for one in each]
    assert [len(prompt.spans) for prompt, _ in found] == [0, 3, 2, 1]
    return found


@pytest.mark.parametrize("tp", [1, 2, 3, 4])
def test_float32_equals_transformers(smolvlm, cases, tp):
    with local_engine(EngineSettings(model=str(smolvlm), tp=tp, dtype="float32", step_tokens=100)) as engine:
        sampling = Sampling(max_tokens=TOKENS, logprobs=0)
        answers = engine.generate(Request(index, prompt, sampling) for index, (prompt, _) in enumerate(cases))
    for outputs, (prompt, expected) in zip(answers.values(), cases, strict=True):
        assert prompt.token_ids == expected.prompt
        assert [output.token for output in outputs] == expected.tokens
        chosen = expected.logits.log_softmax(-1).amax(-1)
        np.testing.assert_allclose([output.logprobs.chosen for output in outputs], chosen, atol=1e-3)


def test_default_settings_and_int8_agree_with_float32(smolvlm, tmp_path):
    folder = one_tile(smolvlm, tmp_path)
    prompts = photo_prompts(folder, 20)
    truths = float32_answers(folder, prompts, 64)
    for tp in (1, 2):
        assert agreement(folder, prompts, truths, tp=tp) >= 0.99
    assert agreement(folder, prompts, truths, tp=2, quantize="int8") >= 0.93
