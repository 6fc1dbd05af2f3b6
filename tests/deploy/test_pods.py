"""The chart's own commands, environment and config, as local processes."""

import base64
import contextlib
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from shardline import Client
from shardline.cluster.client import ShardlineError
from tests.deploy.chart import IS_INSIDE, can_isolate, pod_templates, render, run, run_isolated
from tests.deploy.pods import Node, Service
from tests.support.known import known_answers
from tests.support.serving import until

pytestmark = pytest.mark.cluster

# One request at a time, so that a few make a long queue.
LLAVA = {"model": "/models/llava", "dtype": "float32", "device": "cpu", "cores_per_rank": 1, "max_batch": 1}


@pytest.mark.skipif(IS_INSIDE or not can_isolate("helm", "nsenter", "chroot"), reason="needs helm and namespaces")
def test_in_namespaces(tmp_path):
    run_isolated(f"{__file__}::test_a_new_model_list_drops_no_stream", tmp_path)


def release(*names):
    return render(
        "cpu-trial",
        config={"models": [LLAVA | {"name": name} for name in names]},
        workerGroups={"cpu": {"cpus": 3}},
        gateway={"leaveSeconds": 0},
        modelCache={"existingClaim": "models"},
    )


@pytest.fixture
def node(tiny, tmp_path):
    shutil.copytree(tiny("llava"), tmp_path / "models/llava")
    run("chmod", "-R", "a+rX", tmp_path / "models")
    node = Node(tmp_path, {"models": tmp_path / "models"})
    yield node
    for pod in node.pods:
        pod.process.kill()


@pytest.mark.skipif(not IS_INSIDE, reason="run by test_in_namespaces")
def test_a_new_model_list_drops_no_stream(tiny, node):
    before, after = release("kept", "removed"), release("kept", "added")
    secret = after["Secret", "trial-keys"] = before["Secret", "trial-keys"]  # As an upgrade keeps it.
    keys = {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
    head, worker, old = (node.start(template, before) for template in pod_templates(before))
    known = known_answers(tiny("llava"), count=2, tokens=40)
    for pod in (head, worker, old):
        pod.until_ready()
    until(lambda: "Serving on" in old.log, 240)

    service = Service(old, 50051)

    # Its connection stays with the old pod until that pod sends it away.
    lasting = Client(service.address, api_key=keys["api_keys"], timeout=240)

    def answer(model, client=lasting):
        deltas = client.stream(**known[1].request, model=model)
        assert [token for delta in deltas for token in delta.token_ids] == known[1].tokens

    def answer_until(model, condition):
        answers = 0
        while not condition():
            answer(model)
            answers += 1
        return answers

    def ranks():
        with Client(f"{service.pod.address}:50051", api_key=keys["admin_key"]) as admin:
            replicas = {model.name: model.replicas for model in admin.status()}
        return {name: [(rank.host, rank.pid) for one in each for rank in one.ranks] for name, each in replicas.items()}

    answer("kept")
    first_ranks = ranks()
    assert [host for host, _ in first_ranks["kept"]] == [worker.address]

    is_over = threading.Event()
    with ThreadPoolExecutor(16) as pool, contextlib.ExitStack() as stack:
        stack.callback(is_over.set)
        traffic = pool.submit(answer_until, "kept", is_over.is_set)
        leaving = pool.submit(answer_until, "removed", is_over.is_set)
        new = node.start(pod_templates(after)[2], after).until_ready()
        # The removed model's streams end whole, and the next is refused.
        refusal = leaving.exception(240)
        assert isinstance(refusal, ShardlineError)
        assert refusal.code == grpc.StatusCode.NOT_FOUND

        service.pod = new
        queued = [pool.submit(answer, "kept") for _ in range(14)]
        until(lambda: any(each.done() for each in queued))
        assert "GenerateStream" not in new.log
        deletion = pool.submit(old.delete)
        until(lambda: not old.passes("readinessProbe"))
        draining = sum(not each.done() for each in queued)
        assert draining
        assert deletion.result() == 0
        assert [each.exception() for each in queued] == [None] * len(queued)
    print(f"{traffic.result()} whole answers during the rollout, and {draining} more that were open at SIGTERM")

    answer("added")
    assert ranks().keys() == {"kept", "added"}
    assert ranks()["kept"] == first_ranks["kept"]

    contacts = set().union(*(pod.contacts for pod in node.pods))
    assert contacts
    assert not [each for each in contacts if re.search(r"169\.254\.|metadata", each)]

    # A gateway that loses its Ray node ends, for Kubernetes to restart it.
    (raylet,) = [process for process in new.processes() if process.name() == "raylet"]
    raylet.kill()
    new.process.wait(60)
