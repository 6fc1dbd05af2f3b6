"""`shardline serve` on a Ray node that declares GPUs, so that placement, visibility and device choice run too."""

import os
from dataclasses import replace

import pytest

from shardline import ShardlineError
from tests.simulated_gpu.machine import ROOT, Machine
from tests.support.known import known_answers
from tests.support.serving import Serving, shardline, until

pytest.importorskip("triton")
pytestmark = [pytest.mark.simulated_gpu, pytest.mark.cluster]

MACHINE = Machine(gpus=2, memory_bytes=4 * 2**30)
# A CPU does the arithmetic of the start's rehearsal, so that is kept small.
SMALL = {"max_batch": 2, "step_tokens": 160, "step_patches": 16, "cache_tokens": 4096}
STALL_SECONDS = 20
"""Longer than any one import or phase of a tiny model's start takes, even on a busy machine."""


@pytest.fixture(scope="module")
def description(tmp_path_factory):
    return tmp_path_factory.mktemp("gpus") / "machine.json"


@pytest.fixture(scope="module")
def server(description):
    # As in a container that is given two of a node's cards, the ids are not the devices' indices.
    environment = MACHINE.environment(description) | {"CUDA_VISIBLE_DEVICES": "105,103"}
    with Serving(description.parent, config={"models": []}, env=environment) as serving:
        yield serving


@pytest.fixture
def load(server, description, tiny):
    """A function that loads a model on a machine with a fault on its second GPU."""

    def load_model(fault="", model=None, **settings):
        replace(MACHINE, fault=fault, faulty_gpu=1).save(description)
        return server.client.load(str(model or tiny("llava")), name="model", **SMALL, **settings)

    yield load_model
    if server.client.status():
        server.client.unload("model")


@pytest.mark.weights
def test_real_weights_answer_from_two_gpus_with_graphs(server, load, smolvlm):
    (replica,) = load(model=smolvlm, tp=2).replicas
    assert [rank.device for rank in replica.ranks] == ["cuda:0", "cuda:1"]
    assert "bfloat16; Triton kernels" in replica.summary
    assert "; CUDA graphs; collectives over symmetric memory and NCCL;" in replica.summary
    assert not replica.fallbacks
    until(lambda: replica.summary in server.log.read_text())
    question = ["--no-tiling", "--image", ROOT / "docs/demo.png", "What does the sign say?"]
    assert "stop" in shardline("ask", "--address", server.address, *question).stdout.lower()


def test_a_fallback_is_in_the_log_and_the_status_and_the_answers_are_right(server, load, tiny):
    load("norm_does_not_compile", dtype="float32", tp=2)
    told = "Running without the Triton kernel add_rms_norm: on rank 1 it raised RuntimeError: PTXAS error"
    until(lambda: told in server.log.read_text())
    assert told in shardline("status", "--address", server.address).stdout
    for known in known_answers(tiny("llava"), count=2, tokens=16):
        assert server.client.generate(**known.request).token_ids == known.tokens


def test_too_few_gpus_get_the_way_out(load):
    with pytest.raises(ShardlineError, match=r"needs 3 GPU\(s\), and the cluster has 2.*lower --tp.*--device cpu\.$"):
        load(tp=3)


def test_a_pipeline_with_a_dead_link_never_becomes_ready_and_shows_why(load):
    with pytest.raises(ShardlineError) as failure:
        load("pipeline_link_is_down", pp=2)
    cause, *output = str(failure.value).splitlines()
    assert cause.startswith("Rank 1: DistBackendError: NCCL error: unhandled system error ncclSystemError")
    for evidence in ("NCCL WARN socketPollConnect: No route to host", "in the phase 'connecting'", "pipeline.py"):
        assert evidence in "\n".join(output)


def test_a_rank_that_crashes_shows_where(load):
    with pytest.raises(ShardlineError, match=r"(?s)Rank 0: Its process has ended.*Segmentation fault.*graph_check.py"):
        load("replay_crashes_the_process")


def test_a_start_that_hangs_is_given_up_and_shows_where(server, load):
    with pytest.raises(ShardlineError) as failure:
        load("rendezvous_hangs", tp=2, start_stall_seconds=STALL_SECONDS)
    assert f"no progress for {STALL_SECONDS} s while connecting" in str(failure.value)
    assert "--no-symmetric-memory" in str(failure.value)
    assert "symmetric_memory.rendezvous(buffer, group)" in str(failure.value)


def test_run_takes_the_one_gpu_and_says_in_one_sentence_that_its_driver_is_old(tiny, tmp_path):
    environment = os.environ | Machine(gpus=1, fault="old_driver").environment(tmp_path / "machine.json")
    result = shardline("run", tiny("llava"), "Hello", env=environment)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "(The NVIDIA driver on your system is too old (found version 12040)); update the driver" in line
    assert line.endswith("or use --device cpu.")
