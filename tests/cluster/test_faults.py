"""Streams are token for token the undisturbed ones, whatever happens to the cluster under them."""

import os
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from shardline import ShardlineError
from tests.support.serving import Serving, Traffic, give_way, shardline, titled, until

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    model = {"name": "llava", "model": tiny("llava"), "tp": 2, "replicas": 2, "dtype": "float32"}
    with Serving(tmp_path_factory.mktemp("faults"), config={"models": [model]}) as serving:
        yield serving


@pytest.fixture
def traffic(server, known):
    with Traffic(server.client, known, model="llava") as running:
        yield running


def whole(server):
    return until(lambda: len(ready := server.ready("llava")) == 2 and [replica.id for replica in ready])


def shapes(server):
    return [(replica.tp, replica.pp) for replica in server.client.status()[0].replicas]


@pytest.mark.parametrize(
    ("rank", "fault", "cause"),
    [
        (0, signal.SIGKILL, "Its process has ended"),
        (1, signal.SIGKILL, "Rank 1: Its process has ended"),
        (1, signal.SIGSTOP, "Rank 1: It has been frozen"),
    ],
)
def test_streams_survive_a_rank(server, traffic, rank, fault, cause):
    whole(server)
    give_way(server.client)
    victim = until(lambda: [replica for replica in server.ready("llava") if replica.running])[0]
    os.kill(victim.ranks[rank].pid, fault)
    until(lambda: victim.id not in [replica.id for replica in server.client.status()[0].replicas])
    traffic.flow()
    assert cause in server.client.status()[0].last_error
    assert not {each.pid for each in victim.ranks} & {process.pid for process in server.descendants()}


def test_a_new_controller_adopts_the_replicas(server, traffic):
    before = whole(server)
    (controller,) = titled(server.process.pid, "ray::Controller")
    controller.suspend()
    traffic.flow()
    controller.kill()
    assert [replica.id for replica in server.ready("llava")] == before
    traffic.flow()


def test_the_start_was_logged_in_phases_and_serving_came_after_every_replica(server):
    start, _, _ = server.log.read_text().partition("Serving on")
    assert re.search(r"Replica \S+ of llava: (importing|preparing the device)", start)
    assert len(re.findall(r"is ready: CPU; TP 2, PP 1; float32; .* kernels; collectives over .*; KV cache", start)) == 2


def test_a_pause_of_the_whole_host_restarts_nothing(server, traffic):
    before, restarts = whole(server), server.client.status()[0].restarts
    logged = len(server.log.read_text())
    server.pause(21)
    traffic.flow()
    assert (whole(server), server.client.status()[0].restarts) == (before, restarts)
    assert "WARNING" not in server.log.read_text()[logged:]


def test_resharding_moves_the_streams(server, traffic):
    for shape in ({"tp": 1, "replicas": 1}, {"tp": 2}, {"tp": 3}, {"tp": 1, "pp": 2}):
        give_way(server.client)
        server.client.scale(**shape)
        assert shapes(server) == [(shape["tp"], shape.get("pp", 1))]
        traffic.flow()
    with pytest.raises(ShardlineError, match="size of 5 is more than the model's 4 attention heads"):
        server.client.scale(tp=5)
    assert shardline("scale", "--pp", 1, "--address", server.address).stdout.startswith("llava: TP 1, PP 1, 1 of 1")
    assert "llava changes: tp from 2 to 3" in server.log.read_text()


def test_a_crash_loop_shows_its_cause_and_ends_when_that_is_mended(server, tiny, tmp_path):
    weights = shutil.copytree(tiny("llava"), tmp_path / "flaky") / "model.safetensors"
    (replica,) = server.client.load(str(weights.parent), name="z").replicas
    weights.rename(tmp_path / "away")
    os.kill(replica.ranks[0].pid, signal.SIGKILL)
    with pytest.raises(ShardlineError, match=r"cannot start. Rank 0: .* has no model.safetensors"):
        server.client.generate("Hello", model="z")
    assert "has no model.safetensors" in server.client.status()[1].last_error
    (tmp_path / "away").rename(weights)
    until(lambda: server.ready("z"))
    assert server.client.generate("Hello", model="z", max_tokens=1).token_ids
    server.client.unload("z")


def test_a_lone_replica_is_waited_for(server, traffic):
    (victim,) = server.ready("llava")
    os.kill(victim.ranks[0].pid, signal.SIGKILL)
    traffic.flow()
    assert server.ready("llava")[0].id != victim.id


def test_a_model_that_cannot_load_disturbs_no_other(server, traffic, tiny, tmp_path):
    broken = shutil.copytree(tiny("llava"), tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(ShardlineError, match=r"Rank 0: .*model.safetensors is not a readable safetensors file"):
        server.client.load(str(broken), name="broken")
    with pytest.raises(ShardlineError, match="tps: unknown key"):
        server.client.load(str(broken), tps=2)
    assert [model.name for model in server.client.status()] == ["llava"]


def test_a_model_wakes_scales_and_sleeps(server, tiny, known):
    settings = {"replicas": 0, "max_replicas": 2, "requests_per_replica": 2, "scale_down_seconds": 2}
    assert not server.client.load(str(tiny("llava")), name="sleepy", dtype="float32", **settings).replicas
    with Traffic(server.client, known, model="sleepy"):
        until(lambda: len(server.ready("sleepy")) == 2)
    until(lambda: not server.client.status()[1].replicas)
    assert re.search(r"sleepy scales from 0 to \d replicas", server.log.read_text())
    server.client.unload("sleepy")


def test_without_room_for_both_shapes_requests_wait_and_a_failed_shape_is_undone(server, tiny, known, tmp_path):
    folder = shutil.copytree(tiny("llava"), tmp_path / "copy")
    settings = {"name": "wide", "dtype": "float32", "cores_per_rank": os.cpu_count() - 1}
    server.client.load(str(folder), **settings)
    with Traffic(server.client, known, model="wide") as traffic:
        server.client.load(str(folder), max_batch=3, **settings)
        traffic.flow()
        with pytest.raises(ShardlineError, match="Rank 0: "):
            server.client.load(str(folder), cache_tokens=2**50, **settings)
        traffic.flow()
        with pytest.raises(ShardlineError, match=r"needs \d+ CPU core\(s\).* and the cluster has"):
            server.client.scale("wide", tp=4)
        traffic.flow()

    # Unloading lets a running stream end, and refuses the next.
    stream = server.client.stream("Hello", model="wide", max_tokens=1500, ignore_eos=True)
    tokens = len(next(stream).token_ids)
    with ThreadPoolExecutor() as pool:
        unloading = pool.submit(server.client.unload, "wide")
        assert tokens + sum(len(delta.token_ids) for delta in stream) == 1500
        unloading.result()
    with pytest.raises(ShardlineError) as refusal:
        server.client.generate("Hello", model="wide")
    assert refusal.value.code == StatusCode.NOT_FOUND


def test_sigterm_drains_and_leaves_nothing(server):
    processes, shared = server.descendants(), set(os.listdir("/dev/shm"))
    stream = server.client.stream("Hello", max_tokens=2000, ignore_eos=True)
    next(stream)
    stopping = threading.Thread(target=server.stop)
    stopping.start()
    assert list(stream)[-1].finish_reason == "length"
    stopping.join()
    assert server.process.returncode == 0
    until(lambda: not [process for process in processes if process.is_running()], 10)
    assert set(os.listdir("/dev/shm")) <= shared
    # The one traceback is that of the rank which could not allocate its cache, quoted with an indent.
    assert re.findall(r"^ *Traceback", server.log.read_text(), re.MULTILINE) in ([], ["  Traceback"])
