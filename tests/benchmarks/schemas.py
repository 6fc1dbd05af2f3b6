"""What requests with a JSON Schema cost their neighbours: `python -m tests.benchmarks.schemas`.

Half of a batch is plain and is timed. The other half is plain in one run and has a schema in the next.
"""

import json
import statistics
import time
from dataclasses import replace

import click

from shardline.cluster.gateway.card import read_card
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.settings import EngineSettings
from tests.support.conversations import ask, build_prompt
from tests.support.schemas import record

LINE = record(item={"type": "string"}, quantity={"type": "integer"}, price={"type": "number"}, paid={"type": "boolean"})
# Too long to finish, so that the batch stays full.
SCHEMA = json.dumps({"type": "array", "items": LINE, "minItems": 1000})


def neighbours_rate(engine, prompt, samplings, neighbours, tokens):
    """Tokens a second of the first `neighbours` requests, once every request has begun to answer."""
    for number, sampling in enumerate(samplings):
        engine.scheduler.add(Request(number, prompt, replace(sampling, seed=number)))
    silent = set(range(len(samplings)))
    while silent:
        silent -= {output.request_id for output in engine.step()}
    count, started = 0, time.perf_counter()
    while count < neighbours * tokens:
        outputs = engine.step()
        assert not any(output.finish for output in outputs), "the batch did not stay full"
        count += sum(output.request_id < neighbours for output in outputs)
    seconds = time.perf_counter() - started
    for number in range(len(samplings)):
        engine.scheduler.cancel(number)
    engine.generate([])
    return count / seconds


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option("--device", default="cpu")
@click.option("--batch", "batches", type=click.IntRange(2), multiple=True, default=[2, 8, 32])
@click.option("--tokens", default=64, help="Timed tokens for each neighbour.")
@click.option("--rounds", default=5)
def main(model, device, batches, tokens, rounds):
    card = read_card(model)
    prompt = build_prompt(card.prompter, ask("List the lines of a grocer's invoice as JSON."))
    plain = Sampling(max_tokens=4096, temperature=0.7)
    constrained = replace(plain, json_schema=SCHEMA, stop_tokens=card.stop_tokens)
    with local_engine(EngineSettings(model=model, max_batch=max(batches)), [device]) as engine:
        engine.generate([Request(0, prompt, replace(constrained, max_tokens=8))])
        print("batch  beside plain  beside schemas    lost   (neighbours' tokens/s, medians)")
        for batch in batches:
            half, rates = batch // 2, {plain: [], constrained: []}
            for _ in range(rounds):
                for others, found in rates.items():
                    found.append(
                        neighbours_rate(engine, prompt, [plain] * half + [others] * (batch - half), half, tokens)
                    )
            before, after = map(statistics.median, rates.values())
            print(f"{batch:5}  {before:12.1f}  {after:14.1f}  {1 - after / before:6.1%}")


if __name__ == "__main__":
    main()
