"""Two Ray nodes and two gateways, each node in a network namespace of its own, joined by a cable that can be cut.

The test runs itself again inside new namespaces, which have no route out and take every process with them.
"""

import os
import pickle
import secrets
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support.serving import Serving, Traffic, give_way, until

pytestmark = pytest.mark.cluster

ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
HEAD, WORKER = "192.0.2.1", "192.0.2.2"
RAY_START = f"{Path(sys.executable).with_name('ray')} start --object-store-memory 100000000 --num-cpus 2"
IS_INSIDE = "SHARDLINE_TEST_NAMESPACE" in os.environ


def can_isolate():
    return shutil.which("ip") and shutil.which("unshare") and subprocess.run([*ISOLATED, "true"]).returncode == 0


@pytest.mark.skipif(IS_INSIDE or not can_isolate(), reason="needs to make network namespaces")
def test_in_namespaces(tiny, known, tmp_path):
    # Handed over, so that the inner run need not import torch and work the answers out again.
    answers = [SimpleNamespace(**each._asdict()) for each in known]
    (handover := tmp_path / "handover").write_bytes(pickle.dumps((tiny("llava"), answers)))
    # With this file at home, a Ray head does not ask cloud metadata addresses where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {"SHARDLINE_TEST_NAMESPACE": str(handover), "HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "OMP_NUM_THREADS": "1"}
    environment |= {"XDG_STATE_HOME": str(tmp_path), "RAY_gcs_rpc_server_reconnect_timeout_s": "15"}
    environment["OMP_WAIT_POLICY"] = "PASSIVE"  # The two nodes share the same cores, so idle threads must not spin.
    # A shell is process 1, to reap orphans.
    runner = f"{sys.executable} -m pytest -q --noconftest --tb short --show-capture no"
    inner = f"{runner} --basetemp {tmp_path}/inner {__file__}::test_two_nodes; exit $?"
    result = subprocess.run(
        [*ISOLATED, "sh", "-c", inner], env=os.environ | environment, capture_output=True, text=True
    )
    assert "1 passed" in result.stdout, result.stdout + result.stderr


def sh(command):
    subprocess.run(command, shell=True, check=True)


def start_head():
    sh(f"{RAY_START} --head --node-ip-address {HEAD} --include-dashboard false")


def start_nodes():
    os.environ.pop("GLOO_SOCKET_IFNAME", None)  # An engine in the outer run set it to loopback.
    sh("mkdir -p /run/netns /tmp/ray; mount -t tmpfs none /run/netns; mount -t tmpfs none /tmp/ray")
    sh("ip netns add worker && ip link add cable type veth peer name cable netns worker")
    for ip, address in {"ip": HEAD, "ip -n worker": WORKER}.items():
        sh(f"{ip} link set lo up && {ip} addr add {address}/24 dev cable && {ip} link set cable up")
    start_head()
    joining = f"mount -t tmpfs none /tmp/ray; {RAY_START} --address {HEAD}:6379 --node-ip-address {WORKER}"
    return lambda: sh(f"ip netns exec worker sh -c '{joining}'")


def hosts(replica):
    return [rank.host for rank in replica.ranks]


@pytest.mark.skipif(not IS_INSIDE, reason="run by test_in_namespaces")
def test_two_nodes(tmp_path):
    folder, known = pickle.loads(Path(os.environ["SHARDLINE_TEST_NAMESPACE"]).read_bytes())
    add_worker = start_nodes()
    config = {"models": [{"name": "llava", "model": folder, "dtype": "float32", "cores_per_rank": 2}]}

    def gateway():
        return Serving(tmp_path, "--ray-address", f"{HEAD}:6379", config=config)

    first = gateway()
    with Traffic(first.client, known) as traffic, ThreadPoolExecutor() as pool:
        # A shape that does not fit says so, and waits for a node while the old one serves.
        scaling = pool.submit(first.client.scale, tp=2)
        detail = until(lambda: "".join(replica.detail for replica in first.client.status()[0].replicas))
        assert "needs 4 CPU core(s), and the cluster has 2" in detail
        traffic.flow()
        give_way(first.client)
        add_worker()
        assert sorted(hosts(scaling.result().replicas[0])) == [HEAD, WORKER]
        traffic.flow()

        give_way(first.client)
        settings = {"name": "llava", "dtype": "float32"}
        (replica,) = first.client.load(str(folder), tp=2, pp=2, cores_per_rank=1, **settings).replicas
        assert hosts(replica) in ([HEAD, HEAD, WORKER, WORKER], [WORKER, WORKER, HEAD, HEAD])
        traffic.flow()
        give_way(first.client)
        first.client.load(str(folder), replicas=2, cores_per_rank=2, **settings)

    # Another gateway with the old config serves the cluster as Admin left it, and outlives the first.
    with gateway() as second, Traffic(second.client, known) as traffic:
        assert first.stop() == 0
        until(lambda: [hosts(replica) for replica in second.ready("llava") if replica.running].count([WORKER]))
        sh("ip link set cable down")
        until(lambda: [hosts(replica) for replica in second.ready("llava")] == [[HEAD]])
        traffic.flow()

    # The head is lost. Its gateway ends, and the next one gives a new head all that Admin had declared.
    with gateway() as third:
        third.client.scale(replicas=1)
        third.client.load(str(folder), name="added", replicas=0, max_replicas=1)
        # These namespaces hold only this test's processes.
        for process in psutil.process_iter():
            if process.name() in ("gcs_server", "raylet"):
                process.kill()
        assert third.process.wait(120) != 0
    start_head()
    with gateway() as fourth:
        assert [model.name for model in fourth.client.status()] == ["added", "llava"]
        assert list(fourth.client.generate(**known[0].request, model="llava").token_ids) == known[0].tokens
