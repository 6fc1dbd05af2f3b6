"""The gateway's own ceiling: 1,000 streams from replicas that cost nothing, and routing among 200 replicas.

The gateway has one core to itself; the clients and the stand-ins share another.
"""

import asyncio
import multiprocessing
import os
import tempfile
import time
import timeit
from pathlib import Path

import grpc
import psutil

from shardline.cluster.composing import compose
from shardline.cluster.config import ClusterConfig, ModelSpec, ServerSettings
from shardline.cluster.control.messages import Routing
from shardline.cluster.gateway.access import Access
from shardline.cluster.gateway.directory import Directory
from shardline.cluster.gateway.gateway import Gateway
from shardline.cluster.gateway.listener import Listener
from shardline.cluster.gateway.route import Route
from shardline.cluster.gateway.services import InferenceService
from shardline.cluster.startup import collector_paused
from shardline.protos import inference_pb2_grpc
from tests.families import SUBJECTS
from tests.support.stand_in import StandIn

STREAMS, TOKENS = 1000, 300


def serve(routing, addresses):
    async def run():
        config, settings, directory = ClusterConfig(), ServerSettings(port=0), Directory()
        with collector_paused():
            directory.update({routing.spec.name: routing})
            await directory.card(routing.spec.model)
        listener = Listener(settings, config.limits)
        service = InferenceService(Gateway(directory, None, config, listener.budget), Access(settings))
        inference_pb2_grpc.add_InferenceServicer_to_server(service, listener.server)
        await listener.start(set())
        addresses.put(listener.address)
        await asyncio.sleep(600)

    os.sched_setaffinity(0, {0})
    asyncio.run(run())


async def streaming(folder):
    replicas = [await StandIn().start() for _ in range(4)]
    routing = Routing(ModelSpec(model=str(folder)), {str(index): each.endpoint for index, each in enumerate(replicas)})
    context = multiprocessing.get_context("spawn")
    addresses = context.Queue()
    (gateway := context.Process(target=serve, args=(routing, addresses), daemon=True)).start()
    channel = grpc.aio.insecure_channel(await asyncio.to_thread(addresses.get))
    os.sched_setaffinity(0, {1})
    # Answers stay undecoded, so that the clients are not what is measured.
    call = channel.unary_stream("/shardline.v1.Inference/GenerateStream")

    async def stream(index):
        return len([_ async for _ in call(compose(f"Story {index}", max_tokens=TOKENS).SerializeToString())])

    for step_seconds in (0.02, 0.01, 0.005):
        for replica in replicas:
            replica.step_seconds = step_seconds
        began, busy = time.perf_counter(), sum(psutil.Process(gateway.pid).cpu_times()[:2])
        messages = sum(await asyncio.gather(*map(stream, range(STREAMS))))
        seconds, busy = time.perf_counter() - began, sum(psutil.Process(gateway.pid).cpu_times()[:2]) - busy
        print(
            f"steps of {step_seconds * 1000:.0f} ms: {STREAMS * TOKENS / seconds:,.0f} tokens/s "
            f"in {messages / seconds:,.0f} messages/s, on {busy / seconds:.0%} of a core"
        )
    gateway.kill()


async def routing():
    replica = await StandIn(step_seconds=60).start()
    route = Route(Routing(ModelSpec(model="stand-in"), {str(index): replica.endpoint for index in range(200)}))
    while not all(link.is_up for link in route.links.values()):
        await asyncio.sleep(0.01)
    keys = iter(range(10**4))
    print(f"routing among 200 replicas: {timeit.timeit(lambda: route.choose(next(keys)), number=10**4) * 100:.0f} µs")


if __name__ == "__main__":
    asyncio.run(routing())
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(streaming(SUBJECTS["llava"].write(Path(scratch))))
