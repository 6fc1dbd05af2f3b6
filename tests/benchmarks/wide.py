"""Inputs far from the four workloads, each at a tenth of its size and at its size, on the real SmolVLM2-256M."""

import asyncio
import json
import re
import tempfile
import time
import timeit
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise, product

import grpc
import numpy as np
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardline import AsyncClient, Cluster
from shardline.cluster.bench.workloads import Inputs
from tests.support.conversations import picture
from tests.support.media_files import data_url, image_file, video_file
from tests.support.schemas import WORD, record
from tests.support.serving import Serving, shardline

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SAMPLED = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.2, "logprobs": 5}
fresh = count()  # No input is used twice, so no cache answers for it.


def words(tokens):
    return f"{next(fresh)} " + "the quick brown fox jumps over a lazy old dog " * (tokens // 10)


def photograph(megapixels):
    side = int((megapixels * 1e6 / 12) ** 0.5)
    return image_file(picture(next(fresh), (4 * side, 3 * side)), "JPEG")


def video(seconds):
    first = np.asarray(picture(next(fresh), (640, 360)))
    return video_file([np.roll(first, frame, 1) for frame in range(10 * seconds)], rate=10)


def timed(call, *arguments, **keywords):
    began = time.perf_counter()
    call(*arguments, **keywords)
    return f"{time.perf_counter() - began:.2f} s"


def schema(fields):
    return json.dumps(record(**{f"field_{next(fresh)}": WORD for _ in range(fields)}))


CASES = {
    "prompt tokens": ([400, 4000], lambda size: {"prompt": words(size)}),
    "sampled tokens": ([64, 640], lambda size: SAMPLED | {"max_tokens": size, "ignore_eos": True}),
    "fields of a schema": ([5, 50], lambda size: {"json_schema": schema(size), "max_tokens": 32}),
    "megapixels": ([1.2, 12], lambda size: {"image": photograph(size)}),
    "seconds of video": ([6, 60], lambda size: {"video": video(size)}),
}


def by_client(server, prompt, image=(), video=(), **sampling):
    return timed(server.client.generate, prompt, images=image, videos=video, **sampling)


def by_cluster(cluster, prompt, image=(), video=(), **sampling):
    return timed(cluster.generate, [prompt], [image], videos=video, **sampling)


def by_command(server, prompt, **request):
    flags = []
    for key, value in request.items():
        if isinstance(value, bytes):
            (path := server.log.with_name("file")).write_bytes(value)
            value = path
        flags.append(f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return timed(shardline, "ask", prompt, *flags, "--address", server.address, check=True)


def by_openai(server, prompt, json_schema=None, logprobs=None, **request):
    kinds = request.keys() & {"image", "video"}
    parts = [{"type": f"{kind}_url", f"{kind}_url": {"url": data_url(request.pop(kind))}} for kind in kinds]
    request |= {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": prompt}]}]}
    request |= {"logprobs": bool(logprobs), "top_logprobs": logprobs}
    if json_schema:
        request["response_format"] = {"type": "json_schema", "json_schema": {"schema": json.loads(json_schema)}}
    url = re.search(r"http://[\d.:]+", server.log.read_text())[0] + "/v1/chat/completions"
    return timed(urllib.request.urlopen, url, json.dumps(request).encode())


def through_each(server, cluster):
    ways = {"client": (by_client, server), "CLI": (by_command, server), "OpenAI": (by_openai, server)}
    ways["Cluster"] = by_cluster, cluster
    for name, (sizes, build) in CASES.items():
        for size in sizes:
            asked = {"prompt": "Describe.", "max_tokens": 1}
            times = ", ".join(f"{way} {send(to, **asked | build(size))}" for way, (send, to) in ways.items())
            processes = [psutil.Process(server.process.pid), *server.descendants()]
            memory = sum(each.memory_full_info().pss for each in processes) >> 20
            print(f"{size} {name}: {times}; the server holds {memory} MiB", flush=True)


def crowds(server, cluster):
    """The `decode` workload, which `shardline bench` runs through the client."""

    async def gathered(prompts, **request):
        async with AsyncClient(server.address) as client:
            await asyncio.gather(*(client.generate(each, **request) for each in prompts))

    for clients, sampling in product([13, 128], [{}, SAMPLED]):
        request = {"max_tokens": 192, "ignore_eos": True} | sampling
        prompts = [Inputs().story() for _ in range(clients)]
        times = f"client {timed(asyncio.run, gathered(prompts, **request))}"
        times += f", Cluster {timed(cluster.generate, prompts, max_batch_size=clients, **request)}"
        if not sampling:
            flags = "--workload=decode", f"--clients={clients}", f"--json={server.log.with_name('json')}"
            shardline("bench", *flags, "--address", server.address, check=True)
            times += f", CLI {json.loads(server.log.with_name('json').read_text())[0]['seconds']:.2f} s"
        print(f"{clients} {'sampled' if sampling else 'greedy'} streams: {times}", flush=True)


def longest_gap(cluster):
    tile = timed(cluster.client.generate, "Describe.", images=photograph(0.3), tiling=False, max_tokens=1)
    stream, times = cluster.client.stream(words(10), max_tokens=4000, ignore_eos=True), []
    with ThreadPoolExecutor() as pool:
        next(stream)
        tiled = pool.submit(cluster.client.generate, "Describe.", images=photograph(2), max_tokens=1)
        while not tiled.done():
            times.append(time.perf_counter())
            next(stream)
    stream.close()
    print(f"beside 13 tiles, a stream's longest gap: {max(b - a for a, b in pairwise(times)):.2f} s; one tile: {tile}")


def flood(cluster):
    """Photographs of 50 megapixels, cut short at their end, so that each costs a whole decoding and no tower's time."""
    file = photograph(50)[:-2000]
    health = health_pb2_grpc.HealthStub(grpc.insecure_channel(cluster.address))

    def watch():
        checks, began = [], time.perf_counter()
        for _ in cluster.client.stream(words(10), max_tokens=600, ignore_eos=True):
            checks.append(timeit.timeit(lambda: health.Check(health_pb2.HealthCheckRequest()), number=1))
        return f"{600 / (time.perf_counter() - began):.0f} tokens/s, slowest health check {max(checks) * 1000:.0f} ms"

    for _ in range(3):
        quiet = watch()
        with ThreadPoolExecutor(24) as pool:
            sent = [pool.submit(cluster.client.generate, "Describe.", images=file[: -next(fresh)]) for _ in range(24)]
            flooded = watch()
            assert not all(each.done() for each in sent), "the flood ended before the stream"
        assert all("truncated" in str(each.exception()) for each in sent)
        print(f"a stream alone: {quiet}; in a flood of photographs: {flooded}", flush=True)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as logs,
        Serving(logs, MODEL, "--http-port", 0) as server,
        Cluster(MODEL) as cluster,
    ):
        for client in (server.client, cluster.client):
            client.generate("Hello", images=photograph(0.1), tiling=False, max_tokens=64, json_schema=schema(9))
        crowds(server, cluster)
        longest_gap(cluster)
        flood(cluster)
        through_each(server, cluster)
