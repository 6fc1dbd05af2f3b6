"""gpu-check's own logic, on a CPU."""

import os
import subprocess
import sys
import time

import pytest

from tests.gpu_check.__main__ import table
from tests.gpu_check.job import Job, Row


def stumble(job, ending):
    with job.row("wrong"):
        raise ValueError("the cause\nits detail")
    with job.row("right") as row:
        row.passed()
    print("last words", flush=True)
    if ending == "crash":
        os._exit(3)
    if ending == "hang":
        time.sleep(60)
    raise KeyError("outside a row")


@pytest.mark.parametrize(
    ("ending", "told"), [("raise", "outside a row"), ("crash", "exit status 3\n"), ("hang", "in stumble")]
)
def test_a_failure_costs_only_its_row_and_is_explained(ending, told, tmp_path):
    job = Job(
        "job", "tests.gpu_check.test_rehearsal.stumble", (ending,), 6 if ending == "hang" else 60, folder=tmp_path
    )
    rows = job.run(deadline=time.monotonic() + 60)
    assert [(row.name, row.verdict) for row in rows] == [("wrong", "FAIL"), ("right", "ok"), ("job", "FAIL")]
    assert "the cause\nits detail" in table(rows)
    assert told in table(rows)


def test_a_ratio_is_to_the_fastest_rival():
    rows = [Row("transformers: many clients").measured(speed, "requests/s") for speed in (8, 4)]
    rows.append(Row("bfloat16: many clients").measured(20, "requests/s", at_least=20))
    *_, ours, ratio = table(rows).splitlines()
    assert ours.startswith("ok")
    assert ratio.startswith("MISS")
    assert "2.50 x" in ratio


def test_the_rehearsal_fills_the_table(tmp_path):
    jobs = ["nccl", "*-llava", "card", "profile", "bfloat16", "fp8", "tp", "transformers"]
    options = ["--device", "cpu", "--engine-only", "--report", tmp_path / "report", "--only", *jobs]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-m", "tests.gpu_check", *options], env=environment, capture_output=True)
    output = (run.stdout + run.stderr).decode()
    assert run.returncode == 0, output
    for row in ("llava: bfloat16 error", "shards at TP 2", "without gRPC", "projected", "ours over transformers"):
        assert row in output
    assert "Self CPU" in (tmp_path / "report").read_text()
