"""One client against the rest, by every protocol, with a stand-in for the replica."""

import asyncio
import json
import logging
import os
import socket
import tracemalloc
import weakref
from contextlib import AsyncExitStack
from dataclasses import replace
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from shardline import Client, ShardlineError
from shardline.cluster import streams
from shardline.cluster.composing import compose
from shardline.cluster.config import ClusterConfig, RequestLimits
from shardline.cluster.fairness import Claim, FairSlots
from shardline.cluster.gateway import pacer
from shardline.cluster.gateway.admission import TokenBucket
from shardline.cluster.gateway.answer import Answer
from shardline.cluster.gateway.errors import Refusal
from shardline.cluster.gateway.link import Link
from shardline.cluster.gateway.sending import Unread, WriteDeadline
from shardline.cluster.media.job import Job
from shardline.cluster.media.pool import MediaPool
from shardline.cluster.protocols.kserve import SERVICE
from shardline.models.contract.prompt import Piece, Prompt, Span
from shardline.protos import kserve_pb2 as kserve
from shardline.workers.collectives.wire import Listener
from shardline.workers.requests import Request, Sampling
from tests.support.front import eventually, front_of, infer_request
from tests.support.stand_in import StandIn

KEYS = ("flood", "guest")
HELLO = [{"role": "user", "content": "Hi"}]
MIB = 2**20


def limited(**limits):
    return ClusterConfig(limits=RequestLimits(**limits))


async def open_streams(stack, client, count):
    """Streams that have begun, and last until the stack closes."""
    opened = [client.stream("Hi", max_tokens=10**6) for _ in range(count)]
    for stream in opened:
        stack.push_async_callback(stream.aclose)
    await asyncio.gather(*map(anext, opened))


async def refusal(call):
    with pytest.raises(ShardlineError) as caught:
        await call
    assert caught.value.code == StatusCode.RESOURCE_EXHAUSTED
    return str(caught.value)


def test_a_key_that_fills_max_requests_does_not_shut_out_another(tiny):
    async def scenario():
        replica = StandIn(step_seconds=0.1)
        async with front_of(tiny("llava"), replica, keys=KEYS, max_requests=256) as front, AsyncExitStack() as stack:
            flood, guest = front.clients.values()
            await open_streams(stack, flood, 256)
            assert "256 requests" in await refusal(flood.generate("Hi"))
            await open_streams(stack, guest, 128)
            assert "256 requests" in await refusal(guest.generate("Hi"))

    asyncio.run(scenario())


def test_each_key_has_limits_of_its_own(tiny):
    async def scenario():
        config = limited(key_requests=2, key_tokens_per_minute=300)
        async with front_of(tiny("llava"), StandIn(step_seconds=0.05), config, KEYS) as front:
            flood, guest = front.clients.values()
            async with AsyncExitStack() as stack:
                await open_streams(stack, flood, 2)
                assert "key has 2 requests" in await refusal(flood.generate("Hi"))
                await guest.generate("A long prompt. " * 100, max_tokens=1)
            assert "300 tokens a minute" in await refusal(guest.generate("Hi"))
            await eventually(lambda: not front.served.requests)

    asyncio.run(scenario())


def test_a_keys_tokens_come_back_with_time_but_do_not_pile_up():
    now = 0
    bucket = TokenBucket(600, lambda: now)
    now += 3600
    bucket.spend(700)
    with pytest.raises(Refusal, match="in 11 s"):
        bucket.check()
    now += 11
    bucket.check()


def test_priority_reaches_the_replica_by_every_protocol(tiny):
    async def scenario():
        async with front_of(tiny("llava"), replica := StandIn()) as front:
            infer = front.channel.unary_unary(f"/{SERVICE}/ModelInfer")
            await front.client.generate("Hi", max_tokens=1)
            await front.client.generate("Hi", max_tokens=1, priority=-1)
            with Client(front.address) as client:
                await asyncio.to_thread(client.generate, "Hi", max_tokens=1, priority=2)
            await front.session.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1, "priority": -3})
            await infer(infer_request({"text_input": b"Hi"}, max_tokens=1, priority=4))
            await infer(infer_request({"text_input": b"Hi", "sampling_parameters": b'{"max_tokens": 1}'}, priority=5))
            await infer(
                infer_request({"text_input": b"Hi", "sampling_parameters": b'{"max_tokens": 1, "priority": 6}'})
            )
            assert [request.priority for request in replica.taken] == [0, -1, 2, -3, 4, 5, 6]

    asyncio.run(scenario())


def test_a_key_whose_files_fill_the_decoders_does_not_hold_up_another_keys(monkeypatch):
    async def scenario():
        pool, begun, may_end = MediaPool(limited(decoders=2)), [], asyncio.Event()

        async def decode(job):
            begun.append(job.data)
            if job.tenant == b"flood":
                await may_end.wait()
            return []

        monkeypatch.setattr(pool, "_run", decode)
        job = Job("", 0, "video", b"flood", {}, b"flood")
        jobs = [job] * 256 + [replace(job, data=b"urgent", priority=-1)]
        flood = asyncio.gather(*map(pool.run, jobs))
        await eventually(lambda: len(begun) == 2)
        await asyncio.gather(*(pool.run(replace(job, data=b"guest", tenant=b"guest")) for _ in range(2)))
        may_end.set()
        await flood
        assert begun[:5] == [b"flood", b"flood", b"guest", b"guest", b"urgent"]

    asyncio.run(scenario())


def test_a_slot_is_not_lost_to_a_waiter_that_leaves_before_or_as_it_is_granted():
    async def scenario():
        slots = FairSlots(1)
        await slots.acquire(Claim())
        early, late, last = [asyncio.create_task(slots.acquire(Claim())) for _ in range(3)]
        await asyncio.sleep(0)
        early.cancel()
        await asyncio.wait([early])
        late.cancel()
        slots.release(Claim())
        await asyncio.wait_for(last, 60)

    asyncio.run(scenario())


@pytest.mark.parametrize("streams", [True, False])
def test_thirty_answers_with_top_logprobs_leave_the_event_loop_short_rounds(tiny, monkeypatch, streams):
    tokens_by_round, delta = [0], Answer.delta

    def counted(answer, outputs):
        tokens_by_round[-1] += len(outputs)
        return delta(answer, outputs)

    async def count_rounds():
        while True:
            await asyncio.sleep(0)
            tokens_by_round.append(0)

    async def ask(session):
        request = {"messages": HELLO, "max_tokens": 60, "logprobs": True, "top_logprobs": 20, "stream": streams}
        text = await (await session.post("/v1/chat/completions", json=request)).text()
        events = [line.removeprefix("data: ") for line in text.split("\n\n")[:-2]] if streams else [text]
        return [entry for event in events for entry in json.loads(event)["choices"][0]["logprobs"]["content"]]

    async def scenario():
        async with front_of(tiny("llava"), StandIn(step_seconds=0.2, step_tokens=60)) as front:
            await front.served.card
            counting = asyncio.create_task(count_rounds())
            answers = await asyncio.gather(*(ask(front.session) for _ in range(30)))
            counting.cancel()
        assert all([len(entry["top_logprobs"]) for entry in answer] == [20] * 60 for answer in answers)
        assert sum(tokens_by_round) == 30 * 60
        assert max(tokens_by_round) * 22 <= 3 * pacer.ROUND

    monkeypatch.setattr(Answer, "delta", counted)
    asyncio.run(scenario())


def test_a_saturated_gateway_refuses_the_key_that_saturates_it_and_logs_that(tiny, caplog):
    async def scenario():
        async with front_of(tiny("llava"), StandIn(), keys=KEYS) as front:
            flood, guest = front.clients.values()
            tenant = front.access.tenant("Bearer flood")

            async def stream():
                while True:
                    await front.gateway._pacer.turn(tenant, pacer.ROUND)

            backlog = [asyncio.create_task(stream()) for _ in range(2048)]
            assert "saturated" in await refusal(flood.generate("Hi"))
            assert len((await guest.generate("Hi", max_tokens=3)).token_ids) == 3
            for task in backlog:
                task.cancel()
            assert (await flood.generate("Hi", max_tokens=1)).token_ids

    with caplog.at_level(logging.INFO, "shardline.requests"):
        asyncio.run(scenario())
    assert "RESOURCE_EXHAUSTED" in caplog.messages[0]
    assert "The gateway is saturated" in caplog.messages[0]


@pytest.mark.parametrize(("protocol", "window"), [("native", 1), ("native", 1024), ("KServe", 1), ("OpenAI", None)])
def test_a_stream_that_is_never_read_gives_up_its_place(tiny, caplog, protocol, window):
    def unread_grpc(stack, address):
        options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", window)]
        channel = stack.enter_context(grpc.insecure_channel(address, options))
        if protocol == "native":
            request = compose("Hi", max_tokens=10**6).SerializeToString()
            return channel.unary_stream("/shardline.v1.Inference/GenerateStream")(request, timeout=60)
        request = infer_request({"text_input": b"Hi"}, streams=True, max_tokens=10**6)
        return channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")(iter([request] * 3), timeout=60)

    def unread_http(stack, url):
        body = json.dumps({"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20}).encode()
        connection = stack.enter_context(socket.create_connection((urlsplit(url).hostname, urlsplit(url).port)))
        connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(body))
        connection.sendall(body)

    async def scenario():
        replica, config = StandIn(step_seconds=0.01, step_tokens=50), limited(unread_seconds=0.3)
        async with front_of(tiny("llava"), replica, config) as front, AsyncExitStack() as stack:
            call = unread_http(stack, front.url) if protocol == "OpenAI" else unread_grpc(stack, front.address)
            await eventually(lambda: "unread_seconds" in caplog.text)
            await eventually(lambda: not front.served.requests and front.budget.free == config.limits.held_bytes)
            assert [link.work for link in front.served.route.links.values()] == [0]
            if call:
                with pytest.raises(grpc.RpcError, match="unread_seconds"):
                    await asyncio.to_thread(list, call)

    with caplog.at_level(logging.INFO, "shardline.requests"):
        asyncio.run(scenario())
    assert "Traceback" not in caplog.text


def test_a_stream_that_is_read_outlasts_the_limit_on_one_write():
    async def scenario():
        deadline = WriteDeadline(0.05)
        for _ in range(10):
            with deadline:
                pass
            await asyncio.sleep(0.02)
        with pytest.raises(Unread), deadline:
            await asyncio.Event().wait()
        assert not asyncio.current_task().cancelling()

    asyncio.run(scenario())


def test_a_failed_calls_cause_is_one_line_of_the_log(tiny, caplog):
    forged = "x\n2027-01-01 INFO forged \x1b[2J\u2028"

    async def scenario():
        async with front_of(tiny("llava"), StandIn()) as front:
            with pytest.raises(ShardlineError):
                await front.client.generate("Hi", model=forged)
            await front.session.post("/v1/chat/completions", json={"messages": [{"role": forged}]})
            await front.session.post("/v1/chat/completions", json={"messages": HELLO, forged: 1})
            garbage = front.channel.unary_unary("/shardline.v1.Inference/Generate")(b"\xff")
            assert await garbage.code() == StatusCode.INVALID_ARGUMENT
            stream = front.channel.stream_stream(
                f"/{SERVICE}/ModelStreamInfer", None, kserve.ModelStreamInferResponse.FromString
            )
            (response,) = [each async for each in stream([infer_request({"text_input": b"Hi"}) + b"\xff"])]
            assert (response.infer_response.id, bool(response.error_message)) == ("an-id", True)

    with caplog.at_level(logging.INFO, "shardline.requests"):
        asyncio.run(scenario())
    causes = "is not served", "messages[0].role", "is not supported", "valid GenerateRequest", "valid ModelInferRequest"
    assert all(cause in line for cause, line in zip(causes, caplog.messages, strict=False))
    assert all(line.isascii() and line.isprintable() for line in caplog.messages)
    assert len(caplog.messages) == len(causes) + 1


def with_pixels(key, size, tenant=b""):
    piece = Piece("video", {"pixels": np.frombuffer(os.urandom(MIB) * size, np.uint8)}, 1, 1)
    return Request(0, Prompt([1], [Span(key, np.arange(1), 1)], {key: piece}), Sampling(max_tokens=1), tenant=tenant)


def test_writes_to_a_frozen_replica_do_not_pile_up_and_text_passes_them():
    async def scenario():
        replica = await StandIn().start()
        replica.reading.clear()
        link = Link("frozen", replica.endpoint, lambda: None)
        await eventually(lambda: link.is_up)
        pixels = []
        for number in range(6):
            attempt = link.submit(with_pixels(bytes([number]), 64))
            pixels.append(weakref.ref(attempt.request.prompt.pieces[bytes([number])].arrays["pixels"]))
            await asyncio.sleep(0.01)
            link.abandon(attempt)
        del attempt
        assert [each() is not None for each in pixels] == [True] + [False] * 5
        assert link._writer.transport.get_write_buffer_size() <= 2 * streams.SLICE_BYTES

        attempts = [link.submit(with_pixels(key, 1, key[:1])) for key in (b"a1", b"a2", b"a3", b"b1")]
        attempts.append(link.submit(Request(0, Prompt([1]), Sampling(max_tokens=1))))
        replica.reading.set()
        await asyncio.gather(*(attempt.read() for attempt in attempts))
        order = [b"".join(request.prompt.pieces) for request in replica.taken]
        assert order == [b"\0", b"", b"a1", b"b1", b"a2", b"a3"]
        link.close()

    asyncio.run(scenario())


def test_large_media_is_not_copied_on_the_event_loop():
    request, listener = with_pixels(b"key", 64), Listener("127.0.0.1")

    def echo():
        channel = listener.accept()
        channel.send(channel.receive())
        channel.close()

    async def scenario():
        echoing = asyncio.create_task(asyncio.to_thread(echo))
        reader, writer = await streams.connect(listener.address)
        await streams.send(writer, request)
        returned = await streams.receive(reader)
        await echoing
        writer.close()
        return [returned.prompt.pieces[b"key"].arrays["pixels"], tracemalloc.get_traced_memory()[1]]

    tracemalloc.start()
    try:
        with listener.socket:
            pixels, peak = asyncio.run(scenario())
    finally:
        tracemalloc.stop()
    assert np.array_equal(pixels, request.prompt.pieces[b"key"].arrays["pixels"])
    assert peak < (2 * 64 + 16) * MIB  # One arrives at each end.
