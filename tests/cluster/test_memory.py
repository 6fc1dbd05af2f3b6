"""What a request can make a gateway hold. The gateway is a process of its own, under a memory cap."""

import asyncio
import json
import multiprocessing
import re
import resource
import shutil
import sys
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import psutil
import pytest

from shardline.cluster.composing import compose
from shardline.cluster.gateway.parsing import count_json_values
from shardline.protos import kserve_pb2 as kserve
from tests.support.conversations import picture
from tests.support.front import front_of, infer_request
from tests.support.media_files import data_url, image_file
from tests.support.stand_in import StandIn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 2**20
SIZE = 8 * MIB
CONTEXT = 2**17
MULTIPLE, ALLOWANCE = 20, 32 * MIB
FIELD_BYTES = 1024
"""As docs/limits.md states them."""
CAP = 512 * MIB
"""On the address space that the gateway adds, most of which is its threads' stacks."""
KEY = "a-key"
INFERENCE, KSERVE = "/shardline.v1.Inference/", "/inference.GRPCInferenceService/"
CHAT, SPEECH = "/v1/chat/completions", "/v1/audio/transcriptions"
PROSE = "The quick brown fox jumps over the lazy dog. "


def status_bytes(pid, name):
    return int(re.search(rf"{name}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def serve(folder, connection):
    async def run():
        async with front_of(folder, StandIn(), keys=(KEY,)) as front:
            await front.clients[KEY].generate("Hi", images=picture(0), max_tokens=1)
            most = status_bytes("self", "VmData") + CAP
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
            connection.send((front.address, front.url))
            await asyncio.to_thread(connection.recv)

    asyncio.run(run())


class Gateway:
    def __init__(self, pid, address, url):
        self.pid, self.address, self.url = pid, address, url

    def send(self, path, body, key=KEY):
        """The status and its words, or "OK"."""
        if path.startswith("/v1/"):
            return self._post(path, body, key)
        with grpc.insecure_channel(self.address) as channel:
            call = channel.stream_stream(path)(iter([body]), metadata=[("authorization", f"Bearer {key}")])
            try:
                (response,) = call
            except grpc.RpcError as error:
                return f"{error.code().name}: {error.details()}"
        if path.endswith("ModelStreamInfer"):
            return kserve.ModelStreamInferResponse.FromString(response).error_message or "OK"
        return "OK"

    def measure(self, path, body, key=KEY):
        """The outcome, and the most that the gateway and its readers grew by."""
        pids = [self.pid, *(child.pid for child in psutil.Process(self.pid).children())]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
        before = sum(status_bytes(pid, "VmRSS") for pid in pids)
        outcome = self.send(path, body, key)
        return outcome, sum(status_bytes(pid, "VmHWM") for pid in pids) - before

    def _post(self, path, body, key):
        kind = "application/json" if path == CHAT else "multipart/form-data; boundary=b"
        request = urllib.request.Request(
            self.url + path, body, {"Authorization": f"Bearer {key}", "Content-Type": kind}
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120):
                return "OK"
        except urllib.error.HTTPError as error:
            problem = json.load(error)["error"]
            return f"{problem['code'].upper()}: {problem['message']}"


@pytest.fixture(scope="module")
def gateway(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llava"), tmp_path_factory.mktemp("memory") / "long")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = CONTEXT
    (folder / "config.json").write_text(json.dumps(config))
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(folder, theirs))
    with pytest.MonkeyPatch.context() as patch:
        # Freed memory goes back to the system, so that one request's does not hide the next one's growth.
        patch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
        process.start()
    theirs.close()
    try:
        gateway = Gateway(process.pid, *ours.recv())
        assert gateway.send(CHAT, chat("Hi") + b" " * 2 * MIB) == "OK"  # Starts a reader.
        yield gateway
        ours.send(None)
        process.join(90)
        assert process.exitcode == 0
    finally:
        process.kill()


def native(prompt, **request):
    return compose(prompt, max_tokens=1, **request).SerializeToString()


def chat(content, messages=(), **fields):
    request = {"messages": [*messages, {"role": "user", "content": content}], "max_tokens": 1, **fields}
    return json.dumps(request, ensure_ascii=False).encode()


def tensors(text):
    return infer_request({"text_input": text.encode()}, max_tokens=1)


def nested(number, content):
    """A field of that number, whose length is spelled in five bytes."""
    length = bytes(len(content) >> shift & 0x7F | (0x80 if shift < 28 else 0) for shift in range(0, 35, 7))
    return bytes([number << 3 | 2]) + length + content


def empty(number, size=SIZE):
    """Millions of empty messages in the field of that number."""
    return bytes([number << 3 | 2, 0]) * (size // 2)


def prose(size):
    return PROSE * (size // len(PROSE))


def image_part(url):
    return [{"type": "image_url", "image_url": {"url": url}}]


@pytest.mark.parametrize(
    "path",
    [INFERENCE + "Generate", KSERVE + "ModelInfer", KSERVE + "ModelStreamInfer", "/shardline.v1.Admin/LoadModel", CHAT],
)
def test_without_a_key_the_body_is_not_read(gateway, path):
    outcome, growth = gateway.measure(path, empty(2, 64 * MIB), key="wrong")
    assert outcome.startswith(("UNAUTHENTICATED", "PERMISSION_DENIED"))
    assert growth < 16 * MIB


FORM_PART = b'--b\r\nContent-Disposition: form-data; name="a"; filename="a"\r\n\r\n\r\n'
WIDE = "\N{GRINNING FACE}"
"""One such character makes Python spend four bytes on each of a string's."""
TURNS = [{"role": role, "content": "Hello."} for role in ("user", "assistant")] * 2500
# The path, the body, and words of the outcome.
REQUESTS = {
    "empty messages": (INFERENCE + "Generate", lambda: empty(2), "fields"),
    "empty parts": (INFERENCE + "GenerateStream", lambda: nested(2, empty(2)), "fields"),
    "empty stop strings": (INFERENCE + "Transcribe", lambda: nested(5, empty(7)), "fields"),
    "empty tensors": (KSERVE + "ModelInfer", lambda: empty(5), "fields"),
    "empty tensors in a stream": (KSERVE + "ModelStreamInfer", lambda: empty(5), "fields"),
    "empty JSON messages": (CHAT, lambda: b'{"messages": [%s{}]}' % (b"{}," * (SIZE // 3)), "fields"),
    "ignored JSON values": (CHAT, lambda: chat("Hi", metadata=[[]] * (SIZE // 4)), "fields"),
    "empty form parts": (SPEECH, lambda: FORM_PART * (SIZE // len(FORM_PART)) + b"--b--\r\n", "256 parts"),
    "a large health check": ("/grpc.health.v1.Health/Check", lambda: nested(1, bytes(SIZE)), "needs no key"),
    "text past the context": (INFERENCE + "Generate", lambda: native(prose(SIZE - 99)), "context of 131072"),
    "text past the context, as a tensor": (KSERVE + "ModelInfer", lambda: tensors(prose(SIZE - 99)), "context of"),
    "wide text past the context, as JSON": (CHAT, lambda: chat(WIDE + prose(SIZE - 99)), "context of 131072"),
    "text that escaping lengthens": (INFERENCE + "Generate", lambda: native(WIDE + "<" * (SIZE - 99)), "context of"),
    "less of that text": (INFERENCE + "Generate", lambda: native(WIDE + "<" * (8 * CONTEXT - 9)), "context of"),
    "as many messages as are parsed": (CHAT, lambda: chat("Hi", TURNS * 8), "context of"),
    "a URL of escapes": (CHAT, lambda: chat(image_part("data:," + "%41" * (SIZE // 3))), "image"),
    "a long URL": (INFERENCE + "Generate", lambda: native("Hi", images="http://" + " " * SIZE), "URL is longer"),
    "a long text that fits": (INFERENCE + "Generate", lambda: native(prose(150_000)), "OK"),
    "a long conversation": (INFERENCE + "Generate", lambda: native(TURNS), "OK"),
    "a long conversation, as JSON": (CHAT, lambda: chat("Hi", TURNS), "OK"),
    "commas and quotes in a text": (CHAT, lambda: chat("Hi", user='\\",[{\\' * (SIZE // 9)), "OK"),
    "a large image": (CHAT, lambda: chat(image_part(data_url(image_file(picture(1)) + bytes(SIZE)))), "OK"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_memory_stays_within_a_small_multiple_of_any_request(gateway, name):
    path, build, words = REQUESTS[name]
    body = build()
    outcome, growth = gateway.measure(path, body)
    print(f"{name}: {len(body) / MIB:.1f} MiB took {growth / MIB:.0f} MiB; {outcome}")
    assert words in outcome
    assert words == "OK" or not outcome.startswith("INTERNAL")
    fields = count_json_values(body, len(body)) if path == CHAT and "fields" not in outcome else 0
    assert growth < MULTIPLE * len(body) + FIELD_BYTES * fields + ALLOWANCE
