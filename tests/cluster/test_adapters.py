"""Adapters as an operator and a client see them."""

import os
import re
import shutil
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardline import ShardlineError
from shardline.cluster.config_file import read_config
from shardline.models.errors import SetupError
from shardline.workers.scheduling.seats import SEATS
from tests.families import SUBJECTS
from tests.support.adapters import adapt, merged_reference
from tests.support.conversations import ask
from tests.support.serving import Serving, shardline

pytestmark = pytest.mark.cluster

PROMPT = "Tell a story that is long enough to fill a few blocks of the cache, and then some more."
GREEDY = {"max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Two folders, each with the merged model's answer."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    references = [merged_reference(SUBJECTS["llava"], tiny("llava"), each, seed=i) for i, each in enumerate(folders)]
    answers = [each.answer(ask(PROMPT), 12).tokens for each in references]
    assert answers[0] != answers[1]
    return list(zip(folders, answers, strict=True))


@pytest.fixture(scope="module")
def server(tiny, adapters, tmp_path_factory):
    arguments = tiny("llava"), "--http-port", 0, "--dtype", "float32", "--lora", f"first={adapters[0][0]}"
    with Serving(tmp_path_factory.mktemp("server"), *arguments) as serving:
        yield serving


def test_the_config_file_names_adapters_relative_to_itself(adapters, tmp_path):
    shutil.copytree(adapters[0][0], tmp_path / "here")
    (path := tmp_path / "config.yaml").write_text("models: [{model: a, lora: {b: here}}]")
    assert read_config(path).models[0].adapter("b").folder == str(tmp_path / "here")
    path.write_text("models: [{model: a, lora: {b: here}}, {model: b}]")
    with pytest.raises(SetupError, match="named 'b'"):
        read_config(path)


def test_an_adapter_is_added_replaced_and_removed_on_the_same_replica(server, adapters, tmp_path):
    client, ((_, first), (_, second)) = server.client, adapters
    (before,) = client.status()
    assert [each.name for each in client.models()] == [before.name, "first"]
    assert client.generate(PROMPT, model="first", **GREEDY).token_ids == first
    assert client.generate(PROMPT, **GREEDY).token_ids not in (first, second)
    url = re.search(r"HTTP is on (\S+)", server.log.read_text())[1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/metrics") as response:
        counts = re.findall(r'completion_tokens_total{adapter="(.*)",model="(.*)"} (.*)', response.read().decode())
    assert sorted(counts) == [("", before.name, "12.0"), ("first", before.name, "12.0")]

    shutil.copytree(adapters[0][0], tmp_path, dirs_exist_ok=True)
    loaded = shardline("load", tmp_path, "--name", "mine", "--adapter-of", before.name, "--address", server.address)
    assert f"adapter mine: {tmp_path}" in loaded.stdout, loaded.stderr
    assert client.generate(PROMPT, model="mine", **GREEDY).token_ids == first
    shutil.copytree(adapters[1][0], tmp_path, dirs_exist_ok=True)
    client.load_adapter("mine", tmp_path)
    answer = client.generate(PROMPT, model="mine", **GREEDY)
    assert (answer.token_ids, answer.usage.cached_tokens) == (second, 0)

    client.unload("mine")
    with pytest.raises(ShardlineError, match="'mine' is not served"):
        client.generate(PROMPT, model="mine")
    assert client.status()[0].replicas[0].id == before.replicas[0].id


def test_a_refused_adapter_is_not_declared(server, tiny, adapters, tmp_path):
    client = server.client
    adapt(SUBJECTS["llava"].reference(tiny("llava")).model, tmp_path, use_dora=True)
    with pytest.raises(ShardlineError, match="use_dora"):
        client.load_adapter("first", tmp_path)
    with pytest.raises(ShardlineError, match="needs a name of its own"):
        client.load_adapter(str(tiny("llava")), adapters[0][0])
    with pytest.raises(ShardlineError, match="'first' is taken"):
        client.load(str(tiny("smolvlm")), name="first")
    assert [dict(each.adapters) for each in client.status()] == [{"first": str(adapters[0][0])}]


def test_more_adapters_than_seats_wait_their_turn(server, adapters, tmp_path):
    names = [f"copy{index}" for index in range(SEATS + 2)]
    for index, name in enumerate(names):
        folder = shutil.copytree(adapters[index % 2][0], tmp_path / name)
        with (folder / "adapter_config.json").open("a") as config:
            config.write(" " * (index + 1))  # Another digest.
        server.client.load_adapter(name, folder)
    with ThreadPoolExecutor(len(names)) as pool:
        answers = pool.map(
            lambda name: server.client.generate(PROMPT, model=name, **GREEDY | {"max_tokens": 99}), names
        )
        assert [each.token_ids[:12] for each in answers] == [adapters[index % 2][1] for index in range(len(names))]


def test_adapters_outlive_replicas_and_a_vanished_one_fails_alone(server, adapters, tmp_path):
    client, request = server.client, GREEDY | {"model": "first", "max_tokens": 600}
    client.load_adapter("gone", shutil.copytree(adapters[1][0], tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    whole, pid = client.generate(PROMPT, **request).token_ids, client.status()[0].replicas[0].ranks[0].pid
    stream = client.stream(PROMPT, **request)
    tokens = list(next(stream).token_ids)
    os.kill(pid, signal.SIGKILL)
    assert tokens + [token for delta in stream for token in delta.token_ids] == whole
    assert client.status()[0].restarts == 1

    client.scale(tp=2)
    with pytest.raises(ShardlineError, match="No such file"):
        client.generate(PROMPT, model="gone")
    assert client.generate(PROMPT, model="first", **GREEDY).token_ids == adapters[0][1]
    assert client.status()[0].restarts == 1
