"""One server, as its clients see it."""

import asyncio
import io
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from PIL import Image

from shardline import AsyncClient, Client, ShardlineError
from shardline.models.registry import load_prompter
from shardline.protos import inference_pb2 as pb
from shardline.protos import inference_pb2_grpc
from tests.families import SUBJECTS
from tests.support.conversations import ask, picture
from tests.support.media_files import data_url, image_file
from tests.support.serving import Serving, Traffic, shardline, titled, until

pytestmark = pytest.mark.cluster

PNG = image_file(picture(0))
GREEDY = {"model": "llava", "max_tokens": 24, "ignore_eos": True}
ENDLESS = {"model": "llava", "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    models = [
        {"name": "llava", "model": tiny("llava"), "tp": 2, "dtype": "float32"},
        {"name": "smol", "model": tiny("smolvlm"), "dtype": "float32", "max_requests": 3, "max_context": 1500},
    ]
    config = {"models": models, "limits": {"items": 4, "decode_seconds": 5}}
    with Serving(tmp_path_factory.mktemp("gateway"), config=config) as serving:
        yield serving
    assert "Traceback" not in serving.log.read_text()


@pytest.fixture
def client(server):
    return server.client


def is_idle(server):
    replicas = [replica for model in server.client.status() if not model.requests for replica in model.replicas]
    return len(replicas) == 2 and not any(each.running or each.waiting or each.used_blocks for each in replicas)


def test_answers_equal_the_references(client, tiny):
    reference = SUBJECTS["llava"].reference(tiny("llava"))
    expected = reference.answer(ask(picture(0), "What is this?"), 24)
    for image in (PNG, picture(0), data_url(PNG)):
        answer = client.generate("What is this?", images=image, **GREEDY)
        assert answer.token_ids == expected.tokens
        assert (answer.finish_reason, answer.usage.completion_tokens) == ("length", 24)
        assert answer.usage.prompt_tokens == len(expected.prompt)
    assert answer.usage.cached_tokens > 0


def test_deltas_add_up_to_the_answer(client):
    request = GREEDY | {"temperature": 1, "seed": 7, "logprobs": 3}
    whole, deltas = client.generate("Hello", **request), list(client.stream("Hello", **request))
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert [bool(delta.finish_reason) for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert [each.token_id for each in whole.logprobs] == whole.token_ids
    assert all(len(each.top) == 3 and each.top[0].logprob >= each.logprob for each in whole.logprobs)


def test_a_seed_decides_the_answer(client):
    def tokens(seed):
        return client.generate("Hello", temperature=1, seed=seed, **GREEDY).token_ids

    assert tokens(-1) == tokens(-1) != tokens(2)
    assert tokens(None) != tokens(None)


def test_a_stop_string_ends_the_answer(client):
    text = client.generate("Hello", **GREEDY).text
    stop = text[9:12]
    answer = client.generate("Hello", stop=stop, **GREEDY)
    assert (answer.text, answer.finish_reason) == (text[: text.index(stop)], "stop")


def test_an_answer_ends_with_the_context(client):
    answer = client.generate("." * 1400, model="smol", ignore_eos=True)
    assert (answer.finish_reason, answer.usage.prompt_tokens + answer.usage.completion_tokens) == ("length", 1500)


def test_the_async_client_streams(server, known):
    async def answer(client, each):
        return [token async for delta in client.stream(**each.request, model="llava") for token in delta.token_ids]

    async def answers():
        async with AsyncClient(server.address) as client:
            return await asyncio.gather(*(answer(client, each) for each in known))

    assert asyncio.run(answers()) == [each.tokens for each in known]


def test_caches_tell_images_apart(client, tiny):
    reference = SUBJECTS["smolvlm"].reference(tiny("smolvlm"))
    pixels = np.asarray(picture(5, (30, 150))).tobytes()
    tall, wide = (Image.frombytes("RGB", size, pixels) for size in [(30, 150), (150, 30)])
    for image in (picture(1), picture(2), picture(1), tall, wide):
        answer = client.generate("What is this?", images=image, **GREEDY | {"model": "smol"})
        assert answer.token_ids == reference.answer(ask(image, "What is this?"), 24).tokens
    untiled = client.generate("What is this?", images=wide, tiling=False, **GREEDY | {"model": "smol"})
    assert untiled.usage.prompt_tokens < answer.usage.prompt_tokens


def test_a_photograph_as_phones_and_editors_save_it_is_its_clean_twin(client, tiny):
    expected = SUBJECTS["llava"].reference(tiny("llava")).answer(ask(picture(4), "What is this?"), 24).tokens
    (exif := Image.Exif())[0x0112] = 6
    sideways = image_file(picture(4).transpose(Image.Transpose.ROTATE_90), exif=exif)
    twins = [sideways, Image.open(io.BytesIO(sideways)), picture(4).convert("RGBA"), image_file(picture(4), "TIFF")]
    for twin in twins:
        assert client.generate("What is this?", images=twin, **GREEDY).token_ids == expected
    clear, white = Image.new("RGBA", (9, 9), (0, 0, 0, 0)), Image.new("RGB", (9, 9), "white")
    assert len({client.generate("What is this?", images=image, **GREEDY).text for image in (clear, white)}) == 1


def test_a_typed_special_token_is_text(client, tiny):
    tokenizer = load_prompter(tiny("llava")).tokenizer
    text = "<image> and </s>"
    spelled = tokenizer(f"USER: {text} ASSISTANT:", split_special_tokens=True)["input_ids"]
    assert client.generate(text, **GREEDY).usage.prompt_tokens == len(spelled)
    assert client.generate(text, images=PNG, **GREEDY).finish_reason == "length"


@pytest.mark.parametrize(
    ("request_", "code", "words"),
    [
        ({"model": "gpt"}, StatusCode.NOT_FOUND, "'gpt' is not served; these are: llava, smol"),
        ({"model": ""}, StatusCode.INVALID_ARGUMENT, "llava, smol"),
        ({"prompt": []}, StatusCode.INVALID_ARGUMENT, "messages is empty"),
        ({"prompt": [{"role": "cat", "content": "x"}]}, StatusCode.INVALID_ARGUMENT, r"messages\[0\].role is 'cat'"),
        ({"prompt": "word " * 3000}, StatusCode.INVALID_ARGUMENT, "no room in a context of 2048"),
        ({"prompt": "word " * 10**6}, StatusCode.INVALID_ARGUMENT, "longer than the context"),
        ({"images": [PNG, b"text"]}, StatusCode.INVALID_ARGUMENT, r"messages\[0\].parts\[1\].image: "),
        ({"images": PNG[:60]}, StatusCode.INVALID_ARGUMENT, r"parts\[0\].image: "),
        ({"images": b""}, StatusCode.INVALID_ARGUMENT, "empty"),
        ({"images": [PNG] * 5}, StatusCode.INVALID_ARGUMENT, "the limit is 4"),
        ({"audio": b"RIFF"}, StatusCode.INVALID_ARGUMENT, "takes text, image"),
        ({"tiling": False}, StatusCode.INVALID_ARGUMENT, "media_options.tiling"),
        ({"temperature": float("nan")}, StatusCode.INVALID_ARGUMENT, "sampling.temperature"),
        ({"top_p": 1.5}, StatusCode.INVALID_ARGUMENT, "sampling.top_p"),
        ({"max_tokens": 0}, StatusCode.INVALID_ARGUMENT, "sampling.max_tokens"),
        ({"stop": [""]}, StatusCode.INVALID_ARGUMENT, "sampling.stop"),
    ],
)
def test_a_mistake_is_named(client, request_, code, words):
    with pytest.raises(ShardlineError, match=words) as refusal:
        client.generate(**{"prompt": "Hello"} | GREEDY | request_)
    assert refusal.value.code == code


def test_random_requests_get_an_answer_or_a_reason_and_harm_no_other(server, known):
    chance = random.Random(0)
    numbers = [0, 1, -1, 0.5, 1e-30, 1e-5, 2, 99, 1e30, float("inf"), float("nan")]
    files = [PNG, PNG[:100], b"", image_file(picture(1, (1, 1))), image_file(picture(1, (499, 1)), "JPEG")]

    def part():
        kind = chance.choice(["text"] * 6 + ["image"] * 3 + ["video", None])
        if kind == "text":
            return pb.Part(text=chance.choice(["", " ", "<image>", "\0{{ x }}%s", "é😀", "a" * 3000, "Hello"]))
        source = chance.choice([{"data": chance.choice(files)}] * 5 + [{"url": "file:///nothing"}, {}])
        return pb.Part(**{kind: pb.Media(**source)} if kind else {})

    def request():
        floats = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]
        sampling = {name: chance.choice(numbers) for name in chance.sample(floats, chance.randrange(3))}
        sampling |= {name: chance.choice([0, 1, 20, 2**31 - 1]) for name in chance.sample(["top_k", "logprobs"], 1)}
        roles = chance.choices(["user", "user", "user", "assistant", "system"], k=chance.choice([0, 1, 1, 1, 2, 3]))
        messages = [pb.Message(role=role, parts=[part() for _ in range(chance.randint(1, 2))]) for role in roles]
        return pb.GenerateRequest(
            model="llava", messages=messages, sampling={"max_tokens": 3, "temperature": 1} | sampling
        )

    codes = []
    with grpc.insecure_channel(server.address) as channel, Traffic(server.client, known, 2, model="llava"):
        for _ in range(300):
            codes.append(inference_pb2_grpc.InferenceStub(channel).Generate.future(request(), timeout=60).code())
    assert set(codes) == {StatusCode.OK, StatusCode.INVALID_ARGUMENT}
    assert codes.count(StatusCode.OK) > 30
    until(lambda: is_idle(server))


def test_a_cancelled_or_late_request_frees_its_blocks(server):
    stream = server.client.stream("Hello", **ENDLESS)
    next(stream)
    stream.close()
    with pytest.raises(ShardlineError) as refusal:
        Client(server.address, timeout=0.2).generate("Hello", **ENDLESS)
    assert refusal.value.code == StatusCode.DEADLINE_EXCEEDED
    until(lambda: is_idle(server))
    until(lambda: "Generate CANCELLED" in server.log.read_text())
    assert "GenerateStream CANCELLED" in server.log.read_text()


def test_a_full_queue_refuses_at_once_and_a_slow_reader_stalls_only_itself(server):
    # With no room to receive into, the streams stay open however fast they are generated.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1)]
    message = pb.Message(role="user", parts=[{"text": "Hello"}])
    request = pb.GenerateRequest(model="smol", messages=[message], sampling={"ignore_eos": True, "logprobs": 20})
    with grpc.insecure_channel(server.address, options) as channel:
        unread = [inference_pb2_grpc.InferenceStub(channel).GenerateStream(request) for _ in range(3)]
        for stream in unread:
            next(stream)
        with pytest.raises(ShardlineError) as refusal:
            server.client.generate("Hello", model="smol")
        assert refusal.value.code == StatusCode.RESOURCE_EXHAUSTED
        unread.pop().cancel()
        until(lambda: [model.requests for model in server.client.status()] == [0, 2])
        assert server.client.generate("Hello", **GREEDY | {"model": "smol"}).finish_reason == "length"
        assert [list(stream)[-1].finish_reason for stream in unread] == ["length"] * 2


@pytest.mark.parametrize(("fault", "words"), [("kill", "crashed its decoder"), ("suspend", "longer to decode")])
def test_a_broken_decoder_costs_only_its_file(server, fault, words):
    server.client.generate("Hello", images=picture(int(time.time())), **GREEDY)
    workers = [each for each in server.descendants() if "media.worker" in " ".join(each.parent().cmdline())]
    for worker in workers:
        worker.suspend()
    with ThreadPoolExecutor() as pool:
        doomed = pool.submit(server.client.generate, "Hello", images=picture(77), **GREEDY)
        until(lambda: server.client.status()[0].requests)
        assert server.client.generate("Hello", **GREEDY).finish_reason == "length"
        for worker in workers if fault == "kill" else ():
            worker.kill()
        with pytest.raises(ShardlineError, match=words):
            doomed.result()
    for worker in workers:
        if worker.is_running():
            worker.kill()
    until(lambda: not any(worker.is_running() for worker in workers))
    assert server.client.generate("Hello", images=picture(len(fault)), **GREEDY).finish_reason == "length"


def test_health_reflection_and_the_model_list(server):
    with grpc.insecure_channel(server.address) as channel:
        for service in ("", "shardline.v1.Inference", "llava", "liveness"):
            response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert response.status == health_pb2.HealthCheckResponse.SERVING
        services = ProtoReflectionDescriptorDatabase(channel).get_services()
        _, call = inference_pb2_grpc.InferenceStub(channel).ListModels.with_call(pb.ListModelsRequest())
    assert {"shardline.v1.Inference", "shardline.v1.Admin", "grpc.health.v1.Health"} <= set(services)
    until(lambda: dict(call.trailing_metadata())["x-request-id"] in server.log.read_text())
    assert [(model.name, list(model.modalities), model.context_tokens) for model in server.client.models()] == [
        ("llava", ["image"], 2048),
        ("smol", ["image", "video"], 1500),
    ]


def test_everything_stays_on_loopback(server):
    connections = [each for process in server.descendants() for each in process.net_connections()]
    hosts = {address.ip for each in connections for address in (each.laddr, each.raddr) if address}
    assert "127.0.0.1" in hosts
    assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not [each for each in server.descendants() if "dashboard/dashboard.py" in " ".join(each.cmdline())]
    assert len(titled(server.process.pid, "ray::Rank")) == 3


def test_the_command_line_asks_and_shows_status(server, tmp_path):
    (image := tmp_path / "picture").write_bytes(PNG)
    asked = shardline("ask", "Hi", "--image", image, "--max-tokens", 5, "--model", "llava", "--address", server.address)
    assert asked.stdout == server.client.generate("Hi", images=PNG, model="llava", max_tokens=5).text.lstrip() + "\n"
    sampling = {"max_tokens": 5, "temperature": 1, "seed": 1, "frequency_penalty": 2, "logprobs": 2, "model": "llava"}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in sampling.items()]
    lines = shardline("ask", "Hi", *flags, "--ignore-eos", "--address", server.address).stdout.splitlines()
    tokens = server.client.generate("Hi", ignore_eos=True, **sampling).token_ids
    assert [(each["token_id"], len(each["top"])) for each in map(json.loads, lines)] == [(each, 2) for each in tokens]
    assert "llava: TP 2, PP 1, 1 of 1 replicas ready" in shardline("status", "--address", server.address).stdout


def test_bench_measures(server, tmp_path):
    outputs = "--json", tmp_path / "results.json", "--chart", tmp_path / "chart.svg"
    run = shardline("bench", "--address", server.address, "--model", "llava", "--clients", 2, *outputs)
    results = json.loads((tmp_path / "results.json").read_text())
    assert {each["workload"]: each["requests"] for each in results} == {
        "single": 6,
        "caption": 2,
        "chat": 8,
        "decode": 2,
    }
    assert all(f"{each['tokens_per_second']:.1f}" in run.stdout for each in results)
    assert "output tokens a second" in (tmp_path / "chart.svg").read_text()


def test_a_taken_port_is_named(server, tiny):
    second = shardline("serve", tiny("llava"), "--port", server.address.rpartition(":")[2])
    assert second.returncode == 1
    assert second.stderr == f"Error: Cannot listen on {server.address}: [Errno 98] Address already in use.\n"
