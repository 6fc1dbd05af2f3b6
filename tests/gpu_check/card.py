"""What the card itself can do, and whether NCCL runs inside a graph."""

import time
from statistics import median

import torch
import torch.distributed as dist
from torch.nn import functional as F

from shardline.models import kernels
from shardline.models.kernels import products
from shardline.models.kernels.gpu import TRITON
from shardline.workers.collectives.distributed import DistributedGroup
from shardline.workers.collectives.symmetric import join_symmetric
from shardline.workers.execution.graphs import CudaRecorder
from shardline.workers.startup.fallbacks import Fallbacks
from shardline.workers.startup.gpu import prepare_gpu
from tests.gpu_check.job import Row
from tests.gpu_check.models import GPU, has_fp8

# The products of one of LLaVA-1.5-7B's layers, as outputs and inputs.
LAYER = [(12288, 4096), (4096, 4096), (22016, 4096), (4096, 11008)]


def _recorded(work):
    recorder = CudaRecorder()
    recorder.warm_up(work)
    return recorder.capture(work)


def _seconds(job, work, repeats):
    """The median time of one call, replayed in a graph so that Python adds nothing."""
    replay, times = _recorded(lambda: [work() for _ in range(repeats)][-1]), []
    for _ in range(1 if job.is_simulated else 7):
        began = time.perf_counter()
        replay().flatten()[0].item()
        times.append(time.perf_counter() - began)
    return median(times) / repeats


@torch.inference_mode()
def ceilings(job):
    prepare_gpu(GPU, needs_triton=True)
    kernels.use_on_gpu(TRITON)
    shrink, repeats = (256, 1) if job.is_simulated else (1, 20)
    name = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    job.report(Row("card", f"{name}, torch {torch.__version__}"))

    def normal(*shape):
        return torch.randn([size // shrink for size in shape], dtype=torch.bfloat16, device=GPU)

    with job.row("card: copy, read plus written") as row:
        source, target = normal(2**29), normal(2**29)
        row.measured(2 * source.nbytes / _seconds(job, lambda: target.copy_(source), repeats) / 1e9, "GB/s")
    with job.row("card: bfloat16 products") as row:
        a, b, c = (normal(8192, 8192) for _ in range(3))
        row.measured(2 * len(a) ** 3 / _seconds(job, lambda: torch.mm(a, b, out=c), repeats) / 1e12, "TFLOP/s")

    weights, tokens = [normal(*shape) for shape in LAYER], [normal(shrink, inputs) for _, inputs in LAYER]
    packers = {"cuBLAS": (lambda weight, _: lambda x: F.linear(x, weight), 2), "ours": (products.GpuProduct, 2)}
    if has_fp8():
        packers["ours in fp8"] = products.fp8, 1
    for name, (packer, itemsize) in packers.items():
        with job.row(f"card: weights read for one token, {name}") as row:
            layer = [(packer(weight, None), x) for weight, x in zip(weights, tokens, strict=True)]
            seconds = _seconds(job, lambda layer=layer: [product(x) for product, x in layer][-1], repeats)
            row.measured(sum(weight.numel() for weight in weights) * itemsize / seconds / 1e9, "GB/s")


@torch.inference_mode()
def collectives(job):
    """In a group of one, which is all that NCCL allows on one card. With more cards, the TP rows have real groups."""
    prepare_gpu(GPU, needs_triton=False)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    members = dist.new_group([0])

    def replays(group):
        x = torch.zeros(4, 64, dtype=torch.bfloat16, device=GPU)
        replay = _recorded(lambda: group.all_gather(group.all_reduce(2 * x), [64]))
        for _ in range(3):
            x.normal_()
            assert replay().equal(2 * x)

    with job.row("NCCL inside a captured graph") as row:
        replays(DistributedGroup(members))
        row.passed("in a group of one")
    with job.row("symmetric memory inside a captured graph") as row:
        fallbacks, token = Fallbacks(lambda mine: [mine]), torch.empty(4096, dtype=torch.bfloat16, device=GPU)
        group = join_symmetric(members, token, bool, fallbacks)
        row.result = " ".join(fallbacks.sentences())
        if group:
            replays(group)
            row.passed("in a group of one")
