"""The bytes that a gateway holds, by every protocol, with a stand-in for the replica."""

import asyncio
import gc
import io
import mmap
from contextlib import AsyncExitStack

import numpy as np
import pytest
from aiohttp import web
from grpc import StatusCode

from shardline import ShardlineError
from shardline.cluster.config import ClusterConfig, RequestLimits
from shardline.cluster.gateway.budget import Budget, Hold
from shardline.cluster.gateway.errors import Refusal
from shardline.cluster.media.limits import MediaLimits
from shardline.cluster.media.worker import process
from shardline.cluster.protocols.kserve import SERVICE
from shardline.protos import inference_pb2 as pb
from shardline.protos import kserve_pb2 as kserve
from tests.support.conversations import picture
from tests.support.front import front_of
from tests.support.media_files import data_url, image_file
from tests.support.stand_in import StandIn

LIMITS = RequestLimits(request_bytes=2**20, held_bytes=2**21)
PNG = image_file(picture(0))
LARGE = PNG + bytes(600_000)
"""Two fit, and a third would leave less room than it takes."""


def gateway(folder, hosts=(), decode=process):
    config = ClusterConfig(limits=LIMITS, media=MediaLimits(url_hosts=hosts))
    return front_of(folder, StandIn(step_seconds=0.02), config, decode=decode)


async def running(stack, client, image):
    stream = client.stream("Hi", images=image, max_tokens=2000)
    stack.push_async_callback(stream.aclose)
    await anext(stream)


async def is_refused(call):
    with pytest.raises(ShardlineError, match="held_bytes") as refusal:
        await call
    return refusal.value.code == StatusCode.RESOURCE_EXHAUSTED


def chat(image):
    part = {"type": "image_url", "image_url": {"url": data_url(image)}}
    return {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}


def tensors(image):
    strings = {"text_input": b"Hi", "image": data_url(image).partition(",")[2].encode()}
    inputs = [{"name": name, "datatype": "BYTES", "contents": {"bytes_contents": [v]}} for name, v in strings.items()]
    return kserve.ModelInferRequest(inputs=inputs, parameters={"max_tokens": {"int64_param": 1}}).SerializeToString()


def test_a_full_gateway_refuses_large_requests_and_answers_small_ones(tiny):
    async def scenario():
        async def download(_):
            return web.Response(body=LARGE)

        await (files := web.ServerRunner(web.Server(download))).setup()
        await web.TCPSite(files, "127.0.0.1", 0).start()
        host = f"127.0.0.1:{files.addresses[0][1]}"
        async with gateway(tiny("llava"), (host,)) as front:
            client, post = front.client, front.session.post
            infer = front.channel.unary_unary(f"/{SERVICE}/ModelInfer")
            stream = front.channel.stream_stream(
                f"/{SERVICE}/ModelStreamInfer", None, kserve.ModelStreamInferResponse.FromString
            )
            async with AsyncExitStack() as stack:
                for _ in range(2):
                    await running(stack, client, LARGE)
                assert await is_refused(client.generate("Hi", images=LARGE))
                assert await is_refused(client.generate("Hi", images=f"http://{host}/large"))
                assert await is_refused(client.transcribe(LARGE))
                assert (await post("/v1/chat/completions", json=chat(LARGE))).status == 429
                assert (await post("/v1/audio/transcriptions", data={"file": io.BytesIO(LARGE)})).status == 429
                assert await infer(tensors(LARGE)).code() == StatusCode.RESOURCE_EXHAUSTED
                large, small = [each.error_message async for each in stream(map(tensors, [LARGE, PNG]))]
                assert ("held_bytes" in large, small) == (True, "")

                assert (await client.generate("Hi", images=PNG, max_tokens=1)).token_ids
                assert (await post("/v1/chat/completions", json=chat(PNG))).status == 200
                assert await infer(tensors(PNG)).code() == StatusCode.OK
            while front.budget.free != LIMITS.held_bytes:
                await asyncio.sleep(0.01)
            assert (await client.generate("Hi", images=f"http://{host}/large", max_tokens=1)).token_ids
            assert (await post("/v1/chat/completions", json=chat(LARGE))).status == 200
            with pytest.raises(ShardlineError, match="larger than max") as refusal:
                await client.generate("Hi", images=LARGE * 2)
            assert refusal.value.code == StatusCode.RESOURCE_EXHAUSTED
        await files.cleanup()

    asyncio.run(scenario())


def test_processed_media_counts_once_for_each_file(tiny):
    def swollen(job, config):
        (item,) = process(job, config)
        item.pieces[0].arrays["more"] = np.zeros(len(LARGE), np.uint8)
        return [item]

    async def scenario():
        async with gateway(tiny("llava"), decode=swollen) as front, AsyncExitStack() as stack:
            for seed in (0, 0, 0, 1, 1):
                await running(stack, front.client, picture(seed))
            assert await is_refused(front.client.generate("Hi", images=picture(2)))

    asyncio.run(scenario())


def test_messages_that_are_still_arriving_are_refused_once_memory_has_grown(tiny):
    async def scenario():
        async with gateway(tiny("llava")) as front:
            generate = front.channel.stream_unary("/shardline.v1.Inference/Generate")
            slow = [generate() for _ in range(5)]
            ballast = mmap.mmap(-1, 256 * 2**20)  # New pages, and more than the process may free meanwhile.
            for offset in range(0, len(ballast), mmap.PAGESIZE):
                ballast[offset] = 1
            ends = asyncio.as_completed([each.code() for each in slow], timeout=20)
            assert [await next(ends) for _ in range(3)] == [StatusCode.RESOURCE_EXHAUSTED] * 3
            assert (await front.client.generate("Hi", max_tokens=1)).token_ids
            ballast.close()
            request = pb.GenerateRequest(messages=[{"role": "user", "parts": [{"text": "Hi"}]}])
            request.sampling.max_tokens = 1
            kept = [each for each in slow if not each.done()]
            for each in kept:
                await each.write(request.SerializeToString())
            assert [await each.code() for each in kept] == [StatusCode.OK] * 2

    gc.collect()
    asyncio.run(scenario())


def test_a_hold_leaves_as_much_free_as_it_has():
    budget = Budget(100)
    with Hold(budget) as first, Hold(budget) as second:
        first.add(50)
        with pytest.raises(Refusal):
            first.add(1)
        second.add(25)
        assert budget.free == 25
    assert budget.free == 100


def test_a_key_that_fills_the_budget_leaves_room_for_another():
    budget, holds = Budget(900), []
    while True:
        holds.append(Hold(budget, b"flood"))
        try:
            holds[-1].add(1)
        except Refusal:
            break
    assert budget.free == 100
    with Hold(budget, b"guest") as guest:
        guest.add(50)
