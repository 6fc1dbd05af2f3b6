"""Renders the chart, and runs tests in namespaces that have no route out."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/chart"
EXAMPLES = {path.stem: path for path in sorted((ROOT / "deploy/values").glob("*.yaml"))}
IMAGE = "--set=image.name=shardline:0.1.0"
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
IS_INSIDE = "SHARDLINE_TEST_NAMESPACE" in os.environ


def run(*command, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout


def render(example, **values):
    """The objects of a release named `trial`, by kind and name."""
    arguments = CHART, IMAGE, "-f", EXAMPLES[example], "-f", "-"
    objects = YAML(typ="safe").load_all(run("helm", "template", "trial", *arguments, input=json.dumps(values)))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects if each}


def pod_templates(objects):
    """The head's, the first worker group's and the gateway's."""
    ray = objects["RayCluster", "trial"]["spec"]
    specs = ray["headGroupSpec"], ray["workerGroupSpecs"][0], objects["Deployment", "trial-gateway"]["spec"]
    return [spec["template"] for spec in specs]


def can_isolate(*tools):
    has_tools = all(map(shutil.which, ["ip", "unshare", *tools]))
    return has_tools and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0


def run_isolated(test, folder):
    # A shell is process 1, to reap orphans.
    script = 'ip link set lo up && "$@"; exit $?'
    pytest = sys.executable, "-m", "pytest", "-qsx", "--tb=short", "--basetemp", folder / "inner", test
    output = run(*ISOLATED, "sh", "-c", script, "sh", *pytest, env=os.environ | {"SHARDLINE_TEST_NAMESPACE": "1"})
    print(output)
    assert "1 passed" in output
