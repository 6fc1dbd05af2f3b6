"""The four workloads on the one-tile SmolVLM: Shardline, its engine alone, transformers, and any OpenAI servers.

One runs at a time, and the rounds take turns, so that a machine whose speed drifts treats them alike.
"""

import argparse
import asyncio
import contextlib
import io
import json
import os
import shlex
import signal
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections import defaultdict
from functools import partial
from pathlib import Path

import skimage.data
from PIL import Image

from shardline.cluster.bench import driver, targets, workloads
from shardline.cluster.cli.measuring import WORKLOADS
from shardline.cluster.cli.table import table
from shardline.models.loading.hub import locate
from shardline.models.registry import load_prompter
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.settings import EngineSettings
from tests.support.agreement import PHOTOGRAPHS, one_tile
from tests.support.conversations import build_prompt
from tests.support.serving import Serving, until
from tests.support.subject import Reference


async def over(opened, inputs, names):
    async with opened as target:
        await driver.measure(target, workloads.warm_up(inputs))
        return {name: (await driver.measure(target, workloads.build(name, inputs))).tokens_per_second for name in names}


def shardline(flags, folder, inputs, names):
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as logs, Serving(logs, folder, *flags.split()) as server:
        start = time.perf_counter() - began
        return asyncio.run(over(targets.grpc(address=server.address), inputs, names)) | {"start": start}


def peer(command, _, inputs, names):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_healthy():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

    began, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(shlex.split(command.format(port=port)), start_new_session=True, **quiet)
    try:
        until(is_healthy, 600)
        start = time.perf_counter() - began
        return asyncio.run(over(targets.openai(f"http://127.0.0.1:{port}/v1", "smolvlm"), inputs, names)) | {
            "start": start
        }
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def in_batches(generate, inputs, names):
    """For what is not a server: each round of the clients' requests is one batch."""

    def opened(part):
        return part if isinstance(part, str) else Image.open(io.BytesIO(part["image"]))

    def rate(workload):
        began = time.perf_counter()
        for batch in zip(*workload.clients, strict=True):
            generate(
                [[(turn["role"], list(map(opened, turn["content"]))) for turn in each] for each in batch],
                workload.tokens,
            )
        return sum(map(len, workload.clients)) * workload.tokens / (time.perf_counter() - began)

    rate(workloads.build("decode", inputs, 1))
    return {name: rate(workloads.build(name, inputs)) for name in names if name != "chat"}


def engine_alone(folder, inputs, names):
    prompter = load_prompter(folder)
    with local_engine(EngineSettings(model=str(folder))) as engine:

        def generate(conversations, tokens):
            prompts = [build_prompt(prompter, each) for each in conversations]
            engine.generate(Request(index, prompt, Sampling(max_tokens=tokens)) for index, prompt in enumerate(prompts))

        return in_batches(generate, inputs, names)


def transformers(folder, inputs, names):
    return in_batches(Reference(folder).generate_batch, inputs, names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", action="append", default=[], metavar="=FLAGS", help="`shardline serve` with these")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help="with {port} in it")
    parser.add_argument("--engine", action="store_true")
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    contenders = {f"shardline {flags}": partial(shardline, flags) for flags in options.serve}
    contenders |= {"engine alone": engine_alone} if options.engine else {}
    contenders |= {"transformers": transformers} if options.transformers else {}
    contenders |= {name: partial(peer, command) for name, command in (each.split("=", 1) for each in options.peer)}

    figures = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as photographs:
        folder = one_tile(locate("HuggingFaceTB/SmolVLM-256M-Instruct"), Path(model))
        for name in PHOTOGRAPHS:
            Image.fromarray(getattr(skimage.data, name)()).save(f"{photographs}/{name}.png")
        for seed in range(options.rounds):
            for name, run in contenders.items():
                measured = run(folder, workloads.Inputs(seed, Path(photographs)), options.workloads)
                print(name, json.dumps({key: round(value, 1) for key, value in measured.items()}), flush=True)
                for key, value in measured.items():
                    figures[name][key].append(value)
    columns = [*options.workloads, "start"]
    rows = [
        [name, *(f"{statistics.median(row[key]):.1f}" if row[key] else "" for key in columns)]
        for name, row in figures.items()
    ]
    print("\nMedians, in output tokens a second; start in seconds\n" + table([["", *columns], *rows]))


if __name__ == "__main__":
    main()
