"""Checks and times the GPU path in one go, and prints one table."""

import argparse
import multiprocessing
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
from tests.simulated_gpu import machine, packages

# By file name, since importing the subjects would load torch into this process.
FAMILIES = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parents[1] / "families")])]
RESULT_WIDTH = 76
BUDGET_SECONDS = 580
CHECK_SECONDS = 150
SHARED_IMPORTS = ["shardline.workers.local", "tests.families", "timm"]
"""Imported once for all the jobs that are forked. None touches the GPU's driver, which would not survive a fork."""
# A name, the rows whose numbers it divides, and the least that it should be.
RATIOS = [
    ("one stream, fp8 over bfloat16", "fp8: one stream", "bfloat16: one stream", 1.5),
    ("many clients, ours over transformers", "bfloat16: many clients", "transformers: many clients", 3),
]


def plan(engine_only):
    """The checks, which run side by side, and the timings, which each have the machine to themselves."""
    checks = [
        *(Job(f"parity-{family}", "parity.check", (family,), CHECK_SECONDS) for family in FAMILIES),
        Job("kernels", "shapes.random_shapes", seconds=CHECK_SECONDS),
        Job("nccl", "card.collectives", seconds=CHECK_SECONDS),
        *(Job(f"shards-{family}", "shapes.shard_shapes", (family,), CHECK_SECONDS) for family in FAMILIES),
    ]
    timings = [
        Job("card", "card.ceilings", seconds=25),
        Job("load", "start.load", seconds=35),
        # This leaves the kernels in Triton's cache, for the starts that are timed next.
        Job("profile", "speed.profile", seconds=65),
        Job("start", "start.phases", seconds=25),
        Job("bfloat16", "speed.serve", (None, engine_only), seconds=75, starts_afresh=True),
        Job("fp8", "speed.serve", ("fp8", engine_only), seconds=65),
        Job("tp", "speed.tensor_parallel", seconds=80),
        Job("transformers", "baseline.measure", seconds=60, is_rival=True),
    ]
    return checks, timings


def table(rows, is_simulated=False):
    # Of rows with one name, the fastest counts.
    numbers = {row.name: row.number for row in sorted((row for row in rows if row.number), key=lambda row: row.number)}
    ratios = [
        Row(name).measured(numbers[top] / numbers[bottom], "x", at_least=least)
        for name, top, bottom, least in RATIOS
        if top in numbers and bottom in numbers
    ]
    rows = [*rows, *ratios]
    if is_simulated:
        rows = [row if row.number is None else Row(row.name, "ran; a simulation has no speed") for row in rows]
    # Errors come first and the table last, where a cut-off log keeps it.
    errors = [f"{row.name}: {row.result[:1600]}\n" for row in rows if row.verdict == "FAIL"]
    cells = [
        (row.verdict, row.name, row.result.partition("\n")[0][:RESULT_WIDTH], row.target)
        for row in (Row("check", "result", "target on an H100"), *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join([*errors, *("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)])


def parse_options():
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="JOB", help="names of jobs, or patterns")
    parser.add_argument("--engine-only", action="store_true", help="time the engine directly, without Ray and gRPC")
    parser.add_argument("--seconds", type=float, default=BUDGET_SECONDS, help="the budget that the jobs share")
    parser.add_argument("--report", type=Path, help="a file for the table and every job's whole output")
    parser.add_argument(
        "--simulate", type=int, metavar="SM", help="use a simulated GPU, such as 80 or 90, and toy sizes"
    )
    parser.add_argument("--gpus", type=int, default=1, help="how many GPUs to simulate")
    parser.add_argument("--bare", action="store_true", help="in a simulation, hide the packages that are not needed")
    options = parser.parse_args()
    names = [job.name for jobs in plan(False) for job in jobs]
    if not any(fnmatchcase(name, pattern) for name in names for pattern in options.only):
        parser.error(f"no job matches; there are {', '.join(names)}")
    return options


def simulate(options, folder):
    """Put the processes that start from now on onto a simulated machine."""
    needed = packages.with_requirements(packages.GPU_CHECK_NEEDS) if options.bare else None
    simulated = machine.Machine(
        gpus=options.gpus, sm=options.simulate, memory_bytes=80 * 2**30, packages=needed, allows_syncs=True
    )
    os.environ.update(simulated.environment(folder / "machine.json"))


def main():
    options, began = parse_options(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="gpu-check-"))
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    if is_simulated := bool(options.simulate):
        simulate(options, folder)
    multiprocessing.set_forkserver_preload(SHARED_IMPORTS)

    def chosen(jobs):
        return [
            replace(
                job,
                function=f"tests.gpu_check.{job.function}",
                seconds=job.seconds * options.seconds / BUDGET_SECONDS,
                is_simulated=is_simulated,
                folder=folder,
            )
            for job in jobs
            if any(fnmatchcase(job.name, pattern) for pattern in options.only)
        ]

    def run(job):
        if job.is_rival:
            job.seconds = max(job.seconds, began + options.seconds - time.monotonic())
        rows = job.run()
        failures = sum(row.verdict == "FAIL" for row in rows)
        print(f"{time.monotonic() - began:4.0f} s  {job.name}: {len(rows)} rows, {failures} failed", flush=True)
        return rows

    checks, timings = map(chosen, plan(options.engine_only))
    # On a GPU all the checks start at once, so that together they take no longer than one may.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) if is_simulated else max(1, len(checks))) as pool:
        results = list(pool.map(run, checks))
        results += list(pool.map(run, timings) if is_simulated else map(run, timings))
    rows = [row for rows in results for row in rows]
    report = options.report or folder / "report.txt"
    text = table(rows, is_simulated)
    if is_simulated:
        text += "\n\nThis was a simulation on a CPU, at toy sizes, and no run on a GPU."
    logs = (f"== {log.stem}\n{log.read_text(errors='replace')}" for log in sorted(folder.glob("*.log")))
    report.write_text("\n\n".join([text, *logs]))
    print(f"\n{text}\n\nTracebacks and profiles are in {report}.")
    return any(row.verdict == "FAIL" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
