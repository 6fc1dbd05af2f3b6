"""OpenAI's and Triton's own clients against one server, with the native API as the reference, and its metrics."""

import base64
import json
import queue
import re
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardline import Client
from tests.support.conversations import picture
from tests.support.media_files import audio_file, data_url, image_file, tone
from tests.support.serving import Serving, until

triton = pytest.importorskip("tritonclient.grpc")
pytestmark = pytest.mark.cluster

KEY = {"authorization": "Bearer user-key"}
PNG = image_file(picture(0))
QUESTION = "What is this?"
SEEDED = {"max_tokens": 24, "temperature": 1, "seed": 7}
LIMIT = 8 * 2**20


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    models = [{"name": name, "model": tiny(name), "dtype": "float32"} for name in ("llava", "gemma3n")]
    config = {"models": models, "limits": {"request_bytes": LIMIT}}
    folder, env = tmp_path_factory.mktemp("protocols"), {"SHARDLINE_API_KEYS": "user-key"}
    with Serving(folder, "--http-port", 0, config=config, env=env) as serving:
        serving.url = re.search(r"HTTP is on (\S+)", serving.log.read_text())[1]
        yield serving
    assert serving.process.returncode == 0
    assert not re.search(f"Traceback|user-key|{QUESTION}", serving.log.read_text())


@pytest.fixture(scope="module")
def native(server):
    return Client(server.address, api_key="user-key")


@pytest.fixture(scope="module")
def expected(native):
    answer = native.generate(QUESTION, images=PNG, model="llava", ignore_eos=True, logprobs=2, **SEEDED)
    assert answer.text
    return answer


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="user-key", max_retries=0) as client:
        yield client


@pytest.fixture
def kserve(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def chat(api, content=None, image=PNG, **fields):
    content = content or [
        {"type": "image_url", "image_url": {"url": data_url(image)}},
        {"type": "text", "text": QUESTION},
    ]
    request = {"model": "llava", "messages": [{"role": "user", "content": content}], "extra_body": {"ignore_eos": True}}
    return api.chat.completions.create(**request | SEEDED | fields)


def tensors(text=QUESTION, image=PNG, sampling=SEEDED, **flags):
    parameters = json.dumps({name: str(value) for name, value in sampling.items()} | {"ignore_eos": "true"})
    strings = {"text_input": text.encode(), "image": base64.encodebytes(image), "sampling_parameters": parameters}
    inputs = [
        triton.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([value], dtype=object))
        for name, value in strings.items()
    ]
    return inputs + [
        triton.InferInput(name, [1], "BOOL").set_data_from_numpy(np.array([on])) for name, on in flags.items()
    ]


def http(server, path, body=None, **headers):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(urllib.request.Request(server.url + path, body, headers)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def samples(server):
    return [each for family in text_string_to_metric_families(http(server, "/metrics")[1]) for each in family.samples]


def metric(server, name, **labels):
    named = [each for each in samples(server) if each.name == f"shardline_{name}"]
    return sum(each.value for each in named if {"model": "llava", **labels}.items() <= each.labels.items())


def test_a_chat_completion_is_the_native_answer(api, expected, server):
    answer = chat(api, logprobs=True, top_logprobs=2, n=1, user="someone")
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (expected.usage.prompt_tokens, 24)
    for ours, theirs in zip(choice.logprobs.content, expected.logprobs, strict=True):
        assert (ours.token, ours.logprob) == (theirs.text, pytest.approx(theirs.logprob, abs=1e-3))
        assert [each.token for each in ours.top_logprobs] == [each.text for each in theirs.top]
    assert f"{answer._request_id} /v1/chat/completions OK" in server.log.read_text()


def test_a_chat_stream_adds_up_and_ends_with_the_usage(api, expected):
    *chunks, last = chat(api, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 24)


def test_response_format_holds_the_answer_to_a_schema(api):
    schema = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 2, "maxItems": 2}
    named = {"type": "json_schema", "json_schema": {"name": "votes", "strict": True, "schema": schema}}
    answer = chat(api, response_format=named, max_tokens=100, extra_body=None)
    assert [vote in ("yes", "no") for vote in json.loads(answer.choices[0].message.content)] == [True, True]
    answer = chat(api, response_format={"type": "json_object"}, max_tokens=4, extra_body=None)
    assert answer.choices[0].message.content.startswith("{")


def test_large_bodies_get_the_same_answer_up_to_the_limit(api, kserve, expected):
    padded = PNG + bytes(3 * 2**20)
    assert chat(api, image=padded).choices[0].message.content == expected.text
    assert (
        kserve.infer("llava", tensors(image=padded), headers=KEY).as_numpy("text_output")[0].decode() == expected.text
    )
    with pytest.raises(openai.BadRequestError, match="'n' other than 1"):
        chat(api, image=padded, n=2)
    with pytest.raises(openai.APIStatusError, match="larger than the limit") as caught:
        chat(api, image=bytes(LIMIT))
    assert caught.value.status_code == 413


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of translations.
def test_speech_is_the_native_answer(api, native):
    sound, short = audio_file(tone()), {"max_tokens": 8}
    request = {"model": "gemma3n", "file": ("speech.wav", sound), "extra_body": short}
    written = native.transcribe(sound, model="gemma3n", language="fr", sampling=short)
    answer = api.audio.transcriptions.create(language="fr", **request)
    assert (answer.text, answer.usage.input_tokens) == (written.text, written.usage.prompt_tokens)
    translated = native.transcribe(sound, model="gemma3n", target_language="en", sampling=short)
    assert api.audio.translations.create(response_format="text", **request) == translated.text
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(sound).decode(), "format": "wav"}}
    heard = native.generate(QUESTION, audio=sound, model="gemma3n", ignore_eos=True, **SEEDED)
    answer = chat(api, [part, {"type": "text", "text": QUESTION}], model="gemma3n")
    assert answer.choices[0].message.content == heard.text
    with pytest.raises(openai.BadRequestError, match="'prompt'"):
        api.audio.transcriptions.create(prompt="Names", **request)


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "'tools'"),
        ({"logit_bias": {"1": 5}}, 400, "'logit_bias'"),
        ({"extra_body": {"temprature": 1}}, 400, "'temprature' is not supported"),
        ({"max_tokens": 2**40}, 400, "max_tokens"),
        ({"top_p": 2, "stream": True}, 400, "top_p must be from 0 to 1"),
        ({"messages": [{"role": "tool", "content": "1"}]}, 400, "messages[0].role"),
        ({"content": [{"type": "image_url"}]}, 400, "messages[0].content[0] has the type image_url"),
        ({"content": [{"type": "video_url", "video_url": {"url": data_url(PNG)}}]}, 400, "1 video part"),
        ({"model": "other"}, 404, "'other' is not served"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "API key"),
    ],
)
def test_a_refusal_has_openais_shape_and_names_the_cause(api, fields, status, cause):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(api, **fields)
    assert caught.value.status_code == status
    assert cause in caught.value.body["message"]
    assert caught.value.request_id


def test_only_health_and_metrics_are_open_over_http(server, api):
    statuses = {path: http(server, path)[0] for path in ("/health", "/metrics", "/v1/models", "/v1/models/llava")}
    assert list(statuses.values()) == [200, 200, 401, 401]
    assert [model.id for model in api.models.list()] == ["gemma3n", api.models.retrieve("llava").id]
    assert http(server, "/v1/embeddings", b"{}", **KEY)[0] == 404
    for body in (b"", b"[]", b"\xff", b'{"messages": [{"role": "user", "content": "\\ud800"}]}', b"[" * 9999):
        assert http(server, "/v1/chat/completions", body, **KEY)[0] == 400
    for kind in ("multipart/form-data", "multipart/form-data; boundary=x", "application/json"):
        assert http(server, "/v1/audio/transcriptions", b"--x\r\nno", **KEY, **{"Content-Type": kind})[0] == 400


def test_a_program_can_hold_both_tritons_client_and_a_server():
    from shardline.cluster.protocols.kserve import SERVICE

    assert triton.service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].full_name == SERVICE


def test_kserve_describes_itself(kserve):
    assert kserve.is_server_live()
    assert kserve.is_server_ready()
    assert [kserve.is_model_ready(name, headers=KEY) for name in ("llava", "other")] == [True, False]
    assert kserve.get_server_metadata(headers=KEY).name == "shardline"
    first = kserve.get_model_metadata("llava", headers=KEY).inputs[0]
    assert (first.name, first.datatype, first.shape) == ("text_input", "BYTES", [1])


def test_kserve_infers_the_native_answer(kserve, expected):
    result = kserve.infer("llava", tensors(exclude_input_in_output=False, return_num_input_tokens=True), headers=KEY)
    assert result.as_numpy("text_output")[0].decode() == QUESTION + expected.text
    assert result.as_numpy("num_input_tokens")[0] == expected.usage.prompt_tokens
    result = kserve.infer("llava", tensors()[:2], parameters=SEEDED | {"ignore_eos": True}, headers=KEY)
    assert result.as_numpy("text_output")[0].decode() == expected.text


@pytest.mark.parametrize(
    ("inputs", "headers", "cause"),
    [
        ({}, None, "UNAUTHENTICATED"),
        ({"text": "USER: <image> Hi ASSISTANT:"}, KEY, "own token '<image>'"),
        ({"sampling": {"n": 2}}, KEY, "'n' other than 1"),
        ({"sampling": {"top_p": "most"}}, KEY, "top_p"),
        ({"return_logprobs": True}, KEY, "'return_logprobs' is not supported"),
    ],
)
def test_kserve_refuses_by_name(kserve, inputs, headers, cause):
    with pytest.raises(triton.InferenceServerException, match=cause):
        kserve.infer("llava", tensors(**inputs), headers=headers)


def test_one_kserve_stream_carries_many_requests_and_outlives_a_refusal(kserve, expected):
    arrivals, texts, errors, ended = queue.Queue(), {"parts": [], "whole": []}, [], 0
    kserve.start_stream(lambda result, error: arrivals.put((result, error)), headers=KEY)
    kserve.async_stream_infer("other", tensors())
    kserve.async_stream_infer("llava", tensors(stream=True), request_id="parts", enable_empty_final_response=True)
    kserve.async_stream_infer("llava", tensors(stream=False), request_id="whole")
    while ended < 2:
        result, error = arrivals.get(timeout=60)
        if error:
            errors.append(error.message())
        else:
            texts[result.get_response().id].append(result.as_numpy("text_output")[0].decode())
            ended += result.get_response().parameters["triton_final_response"].bool_param
    assert ["".join(texts["parts"])] == texts["whole"] == [expected.text]
    assert len(texts["parts"]) > 1
    assert errors == ["The model 'other' is not served; these are: gemma3n, llava."]


def test_a_client_that_leaves_cancels_its_request(server, api, kserve):
    before, arrivals = metric(server, "requests_total", status="CANCELLED"), queue.Queue()
    with chat(api, max_tokens=1900, stream=True) as stream:
        next(stream)
    with pytest.raises(openai.APITimeoutError):
        chat(api, max_tokens=1900, timeout=0.2)
    kserve.start_stream(lambda result, error: arrivals.put(result), headers=KEY)
    kserve.async_stream_infer("llava", tensors(sampling={"max_tokens": 1900}, stream=True))
    assert arrivals.get(timeout=60)
    kserve.stop_stream(cancel_requests=True)
    until(lambda: metric(server, "requests_total", status="CANCELLED") == before + 3, 20)
    assert metric(server, "requests_in_flight") == 0


def test_metrics_count_what_was_answered(server, api, expected):
    names = "time_to_first_token_seconds_count", "completion_tokens_total", "prompt_tokens_total"
    names += "cached_tokens_total", "media_cache_hits_total", "media_cache_misses_total"
    before = [metric(server, name) for name in names]
    usage = chat(api).usage
    gains = [metric(server, name) - earlier for name, earlier in zip(names, before, strict=True)]
    assert gains == [1, 24, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, 1, 0]
    assert metric(server, "replicas_ready") == 1
    until(lambda: metric(server, "steps_total") >= 24 and metric(server, "step_seconds_total") > 0)
    assert {each.labels.get("model") for each in samples(server)} <= {None, "llava", "gemma3n"}


def test_the_dashboard_and_the_manual_use_the_real_metrics(server, expected):
    root, labels = Path(__file__).parents[2], {each.name: set(each.labels) for each in samples(server)}
    dashboard = json.loads((root / "deploy/dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    shown = set()
    for target in [*targets, {"expr": dashboard["templating"]["list"][1]["query"], "legendFormat": ""}]:
        names = re.findall(r"shardline_\w+", target["expr"])
        groups = re.findall(r"by \((.*?)\)|(\w+)=~|{{(\w+)}}", target["expr"] + target["legendFormat"])
        used = set(re.findall(r"\w+", " ".join(map(" ".join, groups))))
        assert names
        assert all(used <= labels[name] for name in names), target
        shown.update(names)
    assert shown == {name for name in labels if not name.endswith(("_sum", "_count"))}
    documented = set(re.findall(r"^\| `(shardline_\w+)`", (root / "docs/metrics.md").read_text(), re.MULTILINE))
    assert documented == {name.removesuffix("_bucket") for name in shown}
