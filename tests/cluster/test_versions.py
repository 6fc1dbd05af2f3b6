"""A model keeps the version that it was declared with, until `load` rolls it to another."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load, save_file

from shardline import ShardlineError
from tests.support.serving import Serving, until

pytestmark = pytest.mark.cluster

QUESTION = {"prompt": "Count to ten.", "ignore_eos": True}
SETTINGS = {"dtype": "float32", "cores_per_rank": 1, "stream_seconds": 0}
SHORT, LONG = 24, 600


def retrain(folder):
    """Save other weights over a checkpoint."""
    path = folder / "model.safetensors"
    tensors = load(path.read_bytes())
    save_file({name: tensor.roll(1, 0) if "lm_head" in name else tensor for name, tensor in tensors.items()}, path)


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return shutil.copytree(tiny("llava"), tmp_path_factory.mktemp("versions") / "model")


@pytest.fixture(scope="module")
def server(folder):
    with Serving(folder.parent, config={"models": [{"name": "m", "model": folder, **SETTINGS}]}) as serving:
        yield serving


def answer(server, tokens):
    return list(server.client.generate(**QUESTION, max_tokens=tokens).token_ids)


def test_load_rolls_to_new_weights_with_no_request_failed_or_mixed(server, folder):
    old, old_long, (first,) = answer(server, SHORT), answer(server, LONG), server.ready("m")
    retrain(folder)
    assert answer(server, SHORT) == old

    with ThreadPoolExecutor() as pool:
        loading = pool.submit(server.client.load, str(folder), name="m", **SETTINGS)
        # Long streams overlap, so that some are under way whenever the new version takes over.
        answers = []
        while not loading.done():
            answers.append(pool.submit(answer, server, LONG))
            if len(answers) > 2:
                answers[-3].result()
        (second,) = loading.result().replicas
    new_long = answer(server, LONG)
    assert new_long[:SHORT] != old
    assert {tuple(each.result()) for each in answers} <= {tuple(old_long), tuple(new_long)}
    assert first.summary.rpartition(" ")[2] != second.summary.rpartition(" ")[2]
    until(lambda: f"{first.id} of m runs an earlier version" in server.log.read_text())


def test_a_replica_that_finds_other_weights_refuses_to_start_and_no_stream_goes_on_with_them(server, folder):
    old, (replica,) = answer(server, LONG), server.ready("m")
    stream = server.client.stream(**QUESTION, max_tokens=LONG)
    tokens = list(next(stream).token_ids)
    os.kill(replica.ranks[0].pid, signal.SIGSTOP)
    retrain(folder)
    os.kill(replica.ranks[0].pid, signal.SIGKILL)
    with pytest.raises(ShardlineError, match=r"The weights in .* have changed since the model was declared"):
        tokens.extend(token for delta in stream for token in delta.token_ids)
    assert tokens == old[: len(tokens)]

    log = server.log.read_text()
    assert f"Replica {replica.id} of m died, and will be replaced. Rank 0: Its process has ended" in log
    assert f"1 stream(s) of m lost replica {replica.id}" in log
    until(lambda: "could not start. Rank 0: The weights in" in server.log.read_text())

    server.client.load(str(folder), name="m", **SETTINGS)
    assert answer(server, SHORT) != old[:SHORT]
