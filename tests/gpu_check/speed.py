"""Times LLaVA-1.5-7B's shape with random weights: through gRPC where Ray is installed, and otherwise directly."""

import asyncio
import itertools
import time
from contextlib import contextmanager
from dataclasses import asdict, replace
from statistics import median
from typing import NamedTuple
from unittest import mock

import torch

from shardline.models.registry import identify, load_prompter
from shardline.workers.collectives.team import Team
from shardline.workers.engine import Engine
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.shard import Shard
from tests.gpu_check.job import Row
from tests.gpu_check.models import GPU, LoneRank, conversation_of, has_fp8, llava_folder, timed_settings, workloads
from tests.support.conversations import build_prompt

# Assumed, not measured: microseconds for a collective of one token over NVLink, by the number of ranks.
COLLECTIVE_MICROSECONDS = {2: 8, 4: 10, 8: 14}


class Timing(NamedTuple):
    first_token_ms: float
    tokens_per_second: float
    """Of one request, after its first token."""
    requests_per_second: float


def serve(job, quantize, engine_only):
    name = quantize or "bfloat16"
    if quantize and not has_fp8():
        job.report(Row(name, "skipped: this GPU and torch cannot multiply in fp8"))
        return
    with llava_folder(job) as folder, _server(job, folder, quantize, engine_only) as (measure, route, ready):
        warm_up, single, many = workloads(job)
        measure(warm_up)
        # The targets are for bfloat16, and fp8's is a ratio.
        stream, first, requests, start = (None,) * 4 if quantize else (180, 35, 20, 20)
        if not quantize:
            job.report(Row("timed", route))
            job.report(Row(f"{name}: start to ready").measured(ready, "s", at_most=start))
        with job.row(f"{name}: one stream") as row:
            timing = measure(single)
            row.measured(timing.tokens_per_second, "tokens/s", at_least=stream)
            job.report(Row(f"{name}: first token").measured(timing.first_token_ms, "ms", at_most=first))
        with job.row(f"{name}: many clients") as row:
            row.measured(measure(many).requests_per_second, f"requests/s from {many.name}", at_least=requests)


@contextmanager
def _server(job, folder, quantize, engine_only):
    """A function that times a workload, the route that it takes, and the seconds from a new process to ready."""
    try:
        if engine_only:
            raise ImportError("--engine-only was given")
        import ray  # noqa: F401

        from shardline import Cluster
        from shardline.cluster.bench import driver, targets
    except ImportError as error:
        route = f"the engine directly, without gRPC: {error}"
    else:
        route = None
    if route:
        with local_engine(timed_settings(job, folder, quantize=quantize), [GPU]) as engine:
            ready = time.time() - job.launched
            yield _direct(engine, folder), route, ready
        return

    async def measure(workload):
        async with targets.grpc(address=cluster.address) as target:
            result = await driver.measure(target, workload)
        first, whole = result.first_token_ms["p50"], result.request_ms["p50"]
        return Timing(first, 1000 * (workload.tokens - 1) / (whole - first), result.requests / result.seconds)

    began = time.time()
    with Cluster(**asdict(timed_settings(job, folder, quantize=quantize)), device="cuda") as cluster:
        yield lambda workload: asyncio.run(measure(workload)), "through gRPC", time.time() - began


def _direct(engine, folder):
    """A closed loop around the engine. Images are processed beforehand, as a gateway's workers would meanwhile, and
    that time is added to each first token's."""
    prompter, ids = load_prompter(folder), itertools.count()

    def prepared(messages):
        began = time.perf_counter()
        return build_prompt(prompter, conversation_of(messages)), time.perf_counter() - began

    def measure(workload):
        clients = [[prepared(messages) for messages in client] for client in workload.clients]
        queues, timelines = {}, {}

        def send(queue):
            (prompt, preparing), request = queue.pop(), next(ids)
            queues[request], timelines[request] = queue, [time.perf_counter() - preparing]
            engine.scheduler.add(Request(request, prompt, Sampling(max_tokens=workload.tokens)))

        began = time.perf_counter()
        for queue in clients:
            send(queue)
        while engine.is_busy:
            for output in engine.step():
                timelines[output.request_id].append(time.perf_counter())
                if output.finish and queues[output.request_id]:
                    send(queues[output.request_id])
        assert {len(times) for times in timelines.values()} == {1 + workload.tokens}
        return Timing(
            1000 * median(times[1] - times[0] for times in timelines.values()),
            (workload.tokens - 1) / median(times[-1] - times[1] for times in timelines.values()),
            len(timelines) / (time.perf_counter() - began),
        )

    return measure


def profile(job):
    """Where the device's time goes. The log has the whole tables."""
    import triton

    activity = torch.profiler.ProfilerActivity.CPU if job.is_simulated else torch.profiler.ProfilerActivity.CUDA
    own_time = "self_cpu_time_total" if job.is_simulated else "self_device_time_total"
    with llava_folder(job) as folder, local_engine(timed_settings(job, folder), [GPU]) as engine:
        compiled = []
        triton.knobs.runtime.jit_post_compile_hook = lambda **event: compiled.append(event["fn"].name)
        measure, (warm_up, single, many) = _direct(engine, folder), workloads(job)
        measure(warm_up)
        shortened = {
            "first token": replace(single, tokens=2, clients=[single.clients[0][:2]]),
            "one stream": replace(single, tokens=single.tokens // 2, clients=[single.clients[0][2:3]]),
            "many clients": replace(many, tokens=many.tokens // 2, clients=[each[:1] for each in many.clients]),
        }
        for name, workload in shortened.items():
            with job.row(f"profile: {name}") as row:
                with torch.profiler.profile(activities=[activity]) as profiler:
                    measure(workload)
                events = profiler.key_averages()
                print(name, events.table(sort_by=own_time, row_limit=25, max_name_column_width=70), sep="\n")
                times = sorted(((getattr(event, own_time), event.key) for event in events), reverse=True)
                total = sum(spent for spent, _ in times)
                row.result = ", ".join(f"{key[:18]} {spent / total:.0%}" for spent, key in times[:3])
        with job.row("kernels compiled after ready") as row:
            assert not compiled, ", ".join(compiled)
            row.passed("none")


def tensor_parallel(job):
    """Projects one stream from one rank's shard on one card, and with several cards measures it."""
    gpus = torch.cuda.device_count()
    with llava_folder(job) as folder:
        # Two for each layer, one for the embedding and one for the logits.
        collectives = 2 * identify(folder)[1].text_config.num_hidden_layers + 2
        warm_up, single, many = workloads(job)
        for tp in (2,) if job.is_simulated else COLLECTIVE_MICROSECONDS:
            with job.row(f"TP {tp}: one stream, projected") as row:
                settings = replace(
                    timed_settings(job, folder, tp=tp), cache_tokens=16384, max_batch=4, step_patches=1024
                )
                with mock.patch("shardline.workers.shard.connect", return_value=(LoneRank(0, tp), None)):
                    measure = _direct(Engine(Shard(settings, Team(0, 1, "", []), GPU)), folder)
                shard_ms, latency = 1000 / measure(single).tokens_per_second, COLLECTIVE_MICROSECONDS[tp]
                basis = f"{shard_ms:.2f} ms measured + {collectives} x {latency} us assumed"
                row.measured(1000 / (shard_ms + collectives * latency / 1000), f"tokens/s ({basis})")
        if gpus > 1:
            devices = [f"cuda:{rank}" for rank in range(gpus)]
            with local_engine(timed_settings(job, folder, tp=gpus), devices) as engine:
                measure, name = (
                    _direct(engine, folder),
                    f"TP {gpus} over {engine.shard.model.placement.group.transport}",
                )
                measure(warm_up)
                job.report(Row(f"{name}: one stream").measured(measure(single).tokens_per_second, "tokens/s"))
                job.report(Row(f"{name}: many clients").measured(measure(many).requests_per_second, "requests/s"))
