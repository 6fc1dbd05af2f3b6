"""Seeded requests with the answers of an undisturbed single rank."""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from shardline.models.kernels.plain.sampling import gumbel
from shardline.models.registry import load_prompter
from shardline.workers.execution.sampler import noise_key
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.settings import EngineSettings
from tests.support.conversations import ask, build_prompt, picture
from tests.support.media_files import image_file
from tests.support.tokenizing import VOCAB

# Float32 sums round differently at each TP size, so a seed whose draw is ever this close to a tie proves nothing.
MARGIN = 2e-3


class Known(NamedTuple):
    request: dict
    tokens: list[int]


def known_answers(folder, count, tokens, margin=MARGIN):
    prompter, known = load_prompter(folder), []
    with local_engine(EngineSettings(model=str(folder), dtype="float32", cache_tokens=4096)) as engine:
        for seed in itertools.count():
            images, text = [picture(seed)] * (seed % 2), f"Tell story {seed}."
            prompt = build_prompt(prompter, ask(*images, text))
            sampling = Sampling(max_tokens=tokens, temperature=1, seed=seed, logprobs=VOCAB)
            (outputs,) = engine.generate([Request(seed, prompt, sampling)]).values()
            logprobs = torch.tensor([[value for _, value in sorted(output.logprobs.top)] for output in outputs])
            keys = np.array([noise_key(seed, len(prompt.token_ids) + index) for index in range(tokens)])
            best, second = (logprobs + gumbel(torch.from_numpy(keys), VOCAB)).topk(2).values.T
            if (best - second).min() > margin:
                request = {"prompt": text, "images": [image_file(image) for image in images], "seed": seed}
                request |= {"max_tokens": tokens, "temperature": 1, "ignore_eos": True}
                known.append(Known(request, [output.token for output in outputs]))
            if len(known) == count:
                break
    return known
