"""What the chart renders, and whether a real API server takes it."""

import json
import os
import secrets
import shutil
import subprocess

import pytest

from shardline.cluster.config_file import read_config
from tests.deploy.chart import CHART, EXAMPLES, IMAGE, IS_INSIDE, can_isolate, pod_templates, render, run, run_isolated
from tests.support.serving import until

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")

RAYCLUSTER_CRD = os.environ.get("RAYCLUSTER_CRD")
SERVICEMONITOR_CRD = os.environ.get("SERVICEMONITOR_CRD")


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_models_of_an_example_fit_its_workers(example, tmp_path):
    objects = render(example, config={"limits": {"request_bytes": 2**28}})
    (path := tmp_path / "config.yaml").write_text(objects["ConfigMap", "trial-config"]["data"]["shardline.yaml"])
    (model,) = read_config(path).models
    (group,) = objects["RayCluster", "trial"]["spec"]["workerGroupSpecs"]
    resources = group["template"]["spec"]["containers"][0]["resources"]
    each = resources["limits"]["nvidia.com/gpu"] if model.device == "cuda" else resources["requests"]["cpu"]
    assert model.ranks * model.replicas == each * group["replicas"]


def test_a_new_model_list_rolls_only_the_gateways():
    before, after = render("one-node"), render("one-node", config={"models": [{"model": "other"}]})
    assert before["RayCluster", "trial"] == after["RayCluster", "trial"]
    assert pod_templates(before)[2] != pod_templates(after)[2]


def test_only_the_gateways_ports_are_open():
    objects = render("two-nodes", service={"type": "LoadBalancer"})
    (service,) = [each for (kind, _), each in objects.items() if kind == "Service"]
    inside, outside = (objects["NetworkPolicy", f"trial-{name}"]["spec"] for name in ("internal", "clients"))

    def selected(labels):
        return [labels.items() <= pod["metadata"]["labels"].items() for pod in pod_templates(objects)]

    assert selected(inside["podSelector"]["matchLabels"]) == [True, True, True]
    assert inside["ingress"] == [{"from": [{"podSelector": inside["podSelector"]}]}]
    assert selected(outside["podSelector"]["matchLabels"]) == selected(service["spec"]["selector"])
    assert selected(service["spec"]["selector"]) == [False, False, True]
    ports = pod_templates(objects)[2]["spec"]["containers"][0]["ports"]
    assert outside["ingress"] == [{"ports": [{"port": port["containerPort"]} for port in ports]}]


@pytest.mark.parametrize(("group", "cause"), [({"gpu": 8}, "is not a key"), ({"cpus": "500m"}, "whole number")])
def test_a_bad_worker_group_is_refused(group, cause):
    with pytest.raises(AssertionError, match=cause):
        render("one-node", workerGroups={"gpu": group})


@pytest.mark.skipif(
    IS_INSIDE or not RAYCLUSTER_CRD or not can_isolate("etcd", "kube-apiserver", "kubectl", "openssl"),
    reason="needs etcd, kube-apiserver, kubectl, namespaces and RAYCLUSTER_CRD",
)
def test_in_namespaces(tmp_path):
    run_isolated(f"{__file__}::test_an_api_server_takes_the_chart", tmp_path)


@pytest.fixture
def api_server(tmp_path, monkeypatch):
    token = secrets.token_hex()
    (tmp_path / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", tmp_path / "accounts.key", "2048")
    commands = {
        "etcd": "--data-dir etcd",
        "kube-apiserver": """--etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --cert-dir .
            --advertise-address 192.0.2.1 --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24
            --token-auth-file tokens.csv --service-account-issuer test
            --service-account-key-file accounts.key --service-account-signing-key-file accounts.key""",
    }
    with (tmp_path / "log").open("w") as log:
        servers = [subprocess.Popen([name, *rest.split()], cwd=tmp_path, stderr=log) for name, rest in commands.items()]
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    authority = f"--certificate-authority={tmp_path}/apiserver.crt"
    until((tmp_path / "apiserver.crt").exists)
    run("kubectl", "config", "set-cluster", "test", "--server=https://127.0.0.1:6443", authority)
    run("kubectl", "config", "set-credentials", "test", "--token", token)
    run("kubectl", "config", "set-context", "test", "--cluster=test", "--user=test")
    run("kubectl", "config", "use-context", "test")
    until(lambda: subprocess.run(["kubectl", "get", "--raw=/readyz"], capture_output=True).returncode == 0)
    yield
    for server in servers:
        server.kill()


@pytest.mark.skipif(not IS_INSIDE, reason="run by test_in_namespaces")
@pytest.mark.usefixtures("api_server")
def test_an_api_server_takes_the_chart():
    for crd in filter(None, [RAYCLUSTER_CRD, SERVICEMONITOR_CRD]):
        run("kubectl", "create", "-f", crd)
        until(lambda crd=crd: "Established" in run("kubectl", "get", "-f", crd, "-ojsonpath={.status.conditions}"))
    for example in EXAMPLES:
        check_release(example)


def check_release(example):
    def kubectl(*arguments, **options):
        return run("kubectl", "-n", example, "--warnings-as-errors", *arguments, **options)

    def try_to_create(*objects):
        items = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", input=items)

    def install(*more):
        """Returns the keys, and how often the Ray cluster and the gateways have been changed."""
        run("helm", "upgrade", "--install", "trial", CHART, "-n", example, "-f", EXAMPLES[example], IMAGE, *more)
        found = json.loads(kubectl("get", "secret/trial-keys", "raycluster/trial", "deploy/trial-gateway", "-ojson"))
        secret, *others = found["items"]
        return secret["data"], [each["metadata"]["generation"] for each in others]

    run("kubectl", "create", "namespace", example)
    kubectl("label", "namespace", example, "pod-security.kubernetes.io/enforce=restricted")
    kubectl("create", "serviceaccount", "default")

    objects = render(example, serviceMonitor={"enabled": bool(SERVICEMONITOR_CRD)})
    try_to_create(*objects.values())
    # A template is checked in full only as a pod.
    for template in pod_templates(objects):
        template["metadata"]["name"] = "pod"
        try_to_create({"apiVersion": "v1", "kind": "Pod", **template})
    objects["RayCluster", "trial"]["spec"]["misspelt"] = True
    with pytest.raises(AssertionError, match="unknown field"):
        try_to_create(objects["RayCluster", "trial"])

    keys, generations = install()
    assert len(set(keys.values())) == 3
    assert generations == [1, 1]
    assert install() == (keys, [1, 1])
    assert install("--set=config.models[0].model=other") == (keys, [1, 2])
