"""The four workloads on the one-tile SmolVLM: Shardline, its engine alone, transformers, and any OpenAI servers.

All are started, and then take turns at each workload, so that a machine whose speed drifts treats them alike.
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


def over(open_target):
    async def rate(workload):
        async with open_target() as target:
            return (await driver.measure(target, workload)).tokens_per_second

    return lambda workload: asyncio.run(rate(workload))


@contextlib.contextmanager
def shardline(flags, folder):
    arguments, config = [folder, *flags.split()], None
    if flags.startswith("{"):
        arguments, config = [], {"models": [{"model": folder, **json.loads(flags)}]}
    with tempfile.TemporaryDirectory() as logs, Serving(logs, *arguments, config=config) as server:
        yield over(lambda: targets.grpc(address=server.address))


@contextlib.contextmanager
def peer(command, _):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_healthy():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(shlex.split(command.format(port=port)), start_new_session=True, **quiet)
    try:
        until(is_healthy, 600)
        yield over(lambda: targets.openai(f"http://127.0.0.1:{port}/v1", "smolvlm"))
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def in_batches(generate):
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

    return rate


@contextlib.contextmanager
def engine_alone(folder):
    prompter = load_prompter(folder)
    with local_engine(EngineSettings(model=str(folder))) as engine:

        def generate(conversations, tokens):
            prompts = [build_prompt(prompter, each) for each in conversations]
            engine.generate(Request(index, prompt, Sampling(max_tokens=tokens)) for index, prompt in enumerate(prompts))

        yield in_batches(generate)


def transformers(folder):
    return contextlib.nullcontext(in_batches(Reference(folder).generate_batch))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", action="append", default=[], metavar="=FLAGS", help="or a model's keys in JSON")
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
    with contextlib.ExitStack() as stack:
        model, photographs = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        folder, rates = one_tile(locate("HuggingFaceTB/SmolVLM-256M-Instruct"), model), {}
        for name in PHOTOGRAPHS:
            Image.fromarray(getattr(skimage.data, name)()).save(photographs / f"{name}.png")
        for name, start in contenders.items():
            began = time.perf_counter()
            rates[name] = stack.enter_context(start(folder))
            figures[name]["start"].append(time.perf_counter() - began)
            rates[name](workloads.Workload("warm-up", 8, [workloads.Inputs().conversation(1)]))
        for seed, workload in enumerate(list(options.workloads) * options.rounds):
            for name, rate in rates.items():
                figures[name][workload].append(rate(workloads.build(workload, workloads.Inputs(seed, photographs))))
            print(workload, {name: round(row[workload][-1], 1) for name, row in figures.items()}, flush=True)
    columns = [*options.workloads, "start"]
    rows = [
        [name, *(f"{statistics.median(row[key]):.1f}" if row[key] else "" for key in columns)]
        for name, row in figures.items()
    ]
    print("\nMedians, in output tokens a second; start in seconds\n" + table([["", *columns], *rows]))


if __name__ == "__main__":
    main()
