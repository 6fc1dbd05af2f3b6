"""gpu-check's own logic, and all its jobs on simulated GPUs."""

import os
import re
import subprocess
import sys
import time

import pytest

from tests.gpu_check.__main__ import BUDGET_SECONDS, FAMILIES, plan, table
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
        "job",
        "tests.gpu_check.test_gpu_check.stumble",
        (ending,),
        6 if ending == "hang" else 60,
        starts_afresh=True,
        folder=tmp_path,
    )
    rows = job.run()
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


def test_the_jobs_fit_the_budget():
    checks, timings = plan(engine_only=False)
    assert max(job.seconds for job in checks) + sum(job.seconds for job in timings) <= BUDGET_SECONDS


def simulate(tmp_path, *options):
    """Run gpu-check, which must not fail, and return its report. Its limits are for a GPU, so they are widened."""
    pytest.importorskip("triton")
    report = tmp_path / "report"
    command = [sys.executable, "-m", "tests.gpu_check", "--seconds", "3000", "--report", report, *options]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, capture_output=True)
    assert run.returncode == 0, (run.stdout + run.stderr).decode()
    assert "This was a simulation" in run.stdout.decode()
    return report.read_text()


@pytest.mark.simulated_gpu
@pytest.mark.timeout(1200)
def test_every_job_runs_on_sm_90_with_only_the_packages_that_it_needs(tmp_path):
    report = simulate(tmp_path, "--simulate", "90", "--bare")
    for family in FAMILIES:
        for row in ("adapters", "schemas", "sampling and penalties", "fp8 error", "shards at TP 2"):
            assert re.search(f"^ok +{family}: {row}", report, re.MULTILINE)
    for row in ("load of a float16 file", "without gRPC", "projected", "ours over transformers", "fp8 over bfloat16"):
        assert row in report
    assert "Self CPU" in report
    assert "tokens/s" not in report


@pytest.mark.simulated_gpu
def test_the_jobs_that_depend_on_the_card_run_on_two_of_sm_80(tmp_path):
    report = simulate(tmp_path, "--simulate", "80", "--gpus", "2", "--only", "*-llava", "card", "fp8", "tp")
    assert "fp8 error" not in report
    for row in ("llava: PP 2", "cannot multiply in fp8", "TP 2 over symmetric memory and NCCL: one stream"):
        assert row in report


@pytest.mark.simulated_gpu
@pytest.mark.cluster
def test_with_ray_installed_the_timings_go_through_grpc(tmp_path):
    assert "through gRPC" in simulate(tmp_path, "--simulate", "80", "--only", "bfloat16")
