"""Checks and times the GPU path in one go, and prints one table."""

import argparse
import importlib
import os
import pkgutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from tests.gpu_check.job import Job, Row

# By file name, since importing the subjects would load torch into this process.
FAMILIES = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parents[1] / "families")])]
RESULT_WIDTH = 76
# A name, the rows whose numbers it divides, and the least that it should be.
RATIOS = [
    ("one stream, fp8 over bfloat16", "fp8: one stream", "bfloat16: one stream", 1.5),
    ("many clients, ours over transformers", "bfloat16: many clients", "transformers: many clients", 3),
]


def plan(engine_only):
    """The checks, which run side by side, and the timings, which each have the machine to themselves."""
    checks = [
        Job("kernels", "shapes.random_shapes"),
        Job("nccl", "card.collectives"),
        *(Job(f"parity-{family}", "parity.check", (family,)) for family in FAMILIES),
        *(Job(f"shards-{family}", "shapes.shard_shapes", (family,)) for family in FAMILIES),
    ]
    timings = [
        Job("card", "card.ceilings", seconds=40),
        # This leaves the kernels in Triton's cache, for the start that is timed next.
        Job("profile", "speed.profile", seconds=80),
        Job("bfloat16", "speed.serve", (None, engine_only), seconds=90),
        Job("fp8", "speed.serve", ("fp8", engine_only), seconds=70),
        Job("tp", "speed.tensor_parallel", seconds=120),
        Job("transformers", "baseline.measure", seconds=240),
    ]
    return checks, timings


def table(rows):
    # Of rows with one name, the fastest counts.
    numbers = {row.name: row.number for row in sorted((row for row in rows if row.number), key=lambda row: row.number)}
    ratios = [
        Row(name).measured(numbers[top] / numbers[bottom], "x", at_least=least)
        for name, top, bottom, least in RATIOS
        if top in numbers and bottom in numbers
    ]
    # Errors come first and the table last, where a cut-off log keeps it.
    errors = [f"{row.name}: {row.result[:1600]}\n" for row in rows if row.verdict == "FAIL"]
    cells = [
        (row.verdict, row.name, row.result.partition("\n")[0][:RESULT_WIDTH], row.target)
        for row in (Row("check", "result", "target on an H100"), *rows, *ratios)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join([*errors, *("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)])


def main():
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at toy sizes")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="JOB", help="names of jobs, or patterns")
    parser.add_argument("--engine-only", action="store_true", help="time the engine directly, without Ray and gRPC")
    parser.add_argument("--seconds", type=float, default=470, help="when to stop and print what there is")
    parser.add_argument("--report", type=Path, help="a file for the table and every job's whole output")
    options = parser.parse_args()
    began = time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="gpu-check-"))
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

    def chosen(jobs):
        return [
            replace(job, function=f"tests.gpu_check.{job.function}", device=options.device, folder=folder)
            for job in jobs
            if any(fnmatchcase(job.name, pattern) for pattern in options.only)
        ]

    def run(job):
        rows = job.run(began + options.seconds)
        failures = sum(row.verdict == "FAIL" for row in rows)
        print(f"{time.monotonic() - began:4.0f} s  {job.name}: {len(rows)} rows, {failures} failed", flush=True)
        return rows

    checks, timings = map(chosen, plan(options.engine_only))
    if not checks + timings:
        parser.error(f"no job matches; there are {', '.join(job.name for jobs in plan(False) for job in jobs)}")
    if options.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        for module in ("tests.families", "tests.kernels.interpreted"):
            importlib.import_module(module)  # Once, for all the forks.
        results = list(map(run, checks))
    else:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            results = list(pool.map(run, checks))
    rows = [row for rows in (*results, *map(run, timings)) for row in rows]
    report = options.report or folder / "report.txt"
    logs = (f"== {log.stem}\n{log.read_text(errors='replace')}" for log in sorted(folder.glob("*.log")))
    report.write_text("\n\n".join([table(rows), *logs]))
    print(f"\n{table(rows)}\n\nTracebacks and profiles are in {report}.")
    if options.device == "cpu":
        print("This was a rehearsal on a CPU, at toy sizes. Its figures say nothing about a GPU.")
    return any(row.verdict == "FAIL" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
