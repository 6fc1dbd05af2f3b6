"""Inputs far from the four workloads, each at a tenth of its size and at its size, on the real SmolVLM2-256M."""

import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from pathlib import Path

import grpc
import numpy as np
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardline import Cluster
from tests.support.conversations import picture
from tests.support.media_files import image_file, video_file
from tests.support.serving import shardline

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


def through_each(cluster, scratch, name, sizes, build, flag=None):
    for size in sizes:
        if flag:
            (path := Path(scratch, "file")).write_bytes(build(size))
            arguments, requests = ["Describe.", f"--{flag}", path], [{f"{flag}s": build(size)} for _ in range(2)]
            prompts = ["Describe."] * 2
        else:
            arguments, requests, prompts = [build(size)], [{}, {}], [build(size), build(size)]
        images = [requests[1].pop("images")] if flag == "image" else None
        times = [
            timed(cluster.client.generate, prompts[0], max_tokens=1, **requests[0]),
            timed(shardline, "ask", *arguments, "--max-tokens", 1, "--address", cluster.address, check=True),
            timed(cluster.generate, prompts[1:], images, max_tokens=1, **requests[1]),
        ]
        memory = sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True)) >> 20
        print(f"{size} {name}: client {times[0]}, CLI {times[1]}, Cluster {times[2]}; {memory} MiB", flush=True)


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
    settings = {"quantize": sys.argv[1]} if sys.argv[1:] else {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Cluster("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", **settings) as cluster,
    ):
        cluster.client.generate("Hello", images=photograph(0.1), tiling=False, max_tokens=64, ignore_eos=True)
        through_each(cluster, scratch, "prompt tokens", [400, 4000], words)
        sampled = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.2, "logprobs": 5}
        for clients, name, sampling in [
            (13, "greedy", {}),
            (128, "greedy", {}),
            (13, "sampled", sampled),
            (128, "sampled", sampled),
        ]:
            request = {"max_batch_size": clients, "max_tokens": 64, "ignore_eos": True} | sampling
            print(
                f"{clients} {name} streams of 64 tokens:",
                timed(cluster.generate, [words(10) for _ in range(clients)], **request),
            )
        longest_gap(cluster)
        flood(cluster)
        through_each(cluster, scratch, "megapixels", [1.2, 12], photograph, "image")
        through_each(cluster, scratch, "seconds of video", [6, 60], video, "video")
