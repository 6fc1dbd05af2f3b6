"""How often other settings pick float32's next token, given float32's tokens so far."""

import itertools
import json

import skimage.data
from PIL import Image

from shardline.models.registry import load_prompter
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sample, Sampling
from shardline.workers.settings import EngineSettings
from tests.support.conversations import ask, build_prompt

# Those that scikit-image ships.
PHOTOGRAPHS = [
    "astronaut",
    "chelsea",
    "coffee",
    "rocket",
    "camera",
    "coins",
    "hubble_deep_field",
    "page",
    "clock",
    "immunohistochemistry",
]
QUESTIONS = [
    "Describe this picture in detail.",
    "Write a short story about what is shown.",
    "List what you can see, with colours.",
    "Explain where and why this might have been taken.",
    "Write a long caption for a blind reader.",
]


def one_tile(source, folder):
    """The checkpoint with tiling off, so that an image is 64 tokens."""
    for file in source.iterdir():
        (folder / file.name).symlink_to(file)
    path = folder / "preprocessor_config.json"
    settings = json.loads(path.read_text()) | {"do_image_splitting": False, "size": {"longest_edge": 512}}
    path.unlink()
    path.write_text(json.dumps(settings))
    return folder


def photo_prompts(folder, count):
    prompter = load_prompter(folder)
    photographs = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in PHOTOGRAPHS]
    pairs = itertools.islice(itertools.product(QUESTIONS, photographs), count)
    return [build_prompt(prompter, ask(photograph, question)) for question, photograph in pairs]


def float32_answers(folder, prompts, tokens):
    sampling = Sampling(max_tokens=tokens, stop_tokens=frozenset({load_prompter(folder).tokenizer.eos_token_id}))
    with local_engine(EngineSettings(model=str(folder), dtype="float32")) as engine:
        outputs = engine.generate(Request(index, prompt, sampling) for index, prompt in enumerate(prompts))
    return [[output.token for output in each] for each in outputs.values()]


def agreement(folder, prompts, truths, **settings):
    """Decodes step by step, as serving does, but puts float32's token in the place of each that is sampled."""
    matches = []
    with local_engine(EngineSettings(model=str(folder), **settings)) as engine:
        scheduler, settle = engine.scheduler, engine.scheduler.settle

        def settle_on_the_truth(samples):
            sequences = scheduler._sampling[0]
            wanted = [truths[each.request.id][len(each.tokens) - len(each.prompt.token_ids)] for each in sequences]
            matches.extend(sample.token == token for sample, token in zip(samples, wanted, strict=True))
            return settle([Sample(token, None) for token in wanted])

        scheduler.settle = settle_on_the_truth
        engine.generate(Request(i, prompts[i], Sampling(max_tokens=len(truth))) for i, truth in enumerate(truths))
    assert len(matches) == sum(map(len, truths))
    return sum(matches) / len(matches)
