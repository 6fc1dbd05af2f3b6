"""Four adapters at once against the base model, on the engine alone: `python -m tests.benchmarks.adapters`."""

import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import transformers

from shardline.models.loading.hub import locate
from shardline.models.registry import load_prompter
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.scheduling.seats import Seats
from shardline.workers.settings import EngineSettings
from tests.support.adapters import DECODER, adapt, declared
from tests.support.conversations import ask, build_prompt

ADAPTERS, RANK = 4, 16


def write_adapters(base, root):
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    for seed in range(ADAPTERS):
        model = adapt(model, root / str(seed), seed, 0.01, r=RANK, target_modules=DECODER + ".*_proj").unload()
        yield declared(root / str(seed))


def rates(engine, seats, prompts, adapters, tokens):
    """Tokens a second over the whole run, and once every stream has its first token."""
    for index, prompt in enumerate(prompts):
        request = Request(index, replace(prompt, adapter=adapters[index % len(adapters)]), Sampling(max_tokens=tokens))
        assert seats.take(request)
        engine.scheduler.add(request)
    began, started, early = time.perf_counter(), set(), 0
    while len(started) < len(prompts):
        outputs = engine.step()
        started |= {output.request_id for output in outputs}
        early += len(outputs)
    decoding = time.perf_counter()
    while engine.is_busy:
        engine.step()
    ended, total = time.perf_counter(), len(prompts) * tokens
    return total / (ended - began), (total - early) / (ended - decoding)


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option("--device", default="cpu")
@click.option("--streams", default=16)
@click.option("--tokens", default=128, type=click.IntRange(2))
@click.option("--rounds", default=3)
def main(model, device, streams, tokens, rounds):
    base = locate(model)
    prompter, seats = load_prompter(base), Seats(str(base))
    prompts = [build_prompt(prompter, ask(f"Tell story number {index}.")) for index in range(streams)]
    settings = EngineSettings(model=str(base), prefix_cache=False)
    with tempfile.TemporaryDirectory() as root, local_engine(settings, [device]) as engine:
        sides = {"base": [None], "adapters": list(write_adapters(base, Path(root)))}
        for adapters in sides.values():
            rates(engine, seats, prompts, adapters, 2)
        runs = [[rates(engine, seats, prompts, each, tokens) for each in sides.values()] for _ in range(rounds)]
    for column, name in enumerate(["whole run", "decoding"]):
        plain, adapted = (statistics.median(run[side][column] for run in runs) for side in range(2))
        print(f"{name}: base {plain:.0f} tokens/s, {ADAPTERS} adapters {adapted:.0f} tokens/s, {adapted / plain:.0%}")


if __name__ == "__main__":
    main()
