"""The kernels equal their plain counterparts on the device: at random shapes, and at those of real shards."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import torch

from shardline.models import kernels
from shardline.models.contract.blocks import BLOCK_SIZE
from shardline.models.contract.model import Batch, Placement
from shardline.models.kernels.layout import Paging
from shardline.models.loading.building import Derived
from shardline.models.loading.loader import build
from shardline.models.parallel.layers import Linear
from shardline.models.registry import identify
from shardline.workers.startup.gpu import prepare_gpu
from tests.families import SUBJECTS
from tests.gpu_check.models import GPU, LoneRank, has_fp8, write_tiny
from tests.kernels.trials import Trials, assert_agree, random_calls


def random_shapes(job):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        with job.row(f"kernels: random shapes in {str(dtype).removeprefix('torch.')}") as row:
            row.passed(_run(dtype, random_calls(seed=0)))
    with job.row("kernels: a cache of over 2^31 entries") as row:
        skipped = 2**31 // (BLOCK_SIZE * 2 * 64)
        calls = [("attention", (2, 1, 64, None, False, 1, 40, skipped)), ("rotation", (2, 1, 64, 64, False, skipped))]
        row.passed(_run(torch.float16, calls))
    if not job.is_simulated:
        with job.row("kernels: 20,000 keys, 200 sequences, 262,400 logits") as row:
            calls = [("attention", (32, 8, 128, None, False, *sizes)) for sizes in ((2, 20_000), (200, 500))]
            row.passed(_run(torch.bfloat16, [*calls, ("sampling", (262_400,))]))


def shard_shapes(job, family):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if job.is_simulated:
            write_tiny(family, folder)
        else:
            (folder / "config.json").write_text(json.dumps(SUBJECTS[family].published_config()))
        found = identify(folder)
    sizes = (2,) if job.is_simulated else (2, 3, 4, 8)
    with job.row(f"{family}: shards at TP {', '.join(map(str, sizes))}") as row:
        calls = calls_of_every_rank(*found, sizes)
        if has_fp8():
            aligned = [sizes for name, sizes in calls if name == "product" and sizes[0] % 16 == sizes[1] % 16 == 0]
            calls += [("fp8_product", sizes) for sizes in aligned]
        row.passed(_run(torch.bfloat16, calls))


def calls_of_every_rank(family, config, sizes):
    calls = {}
    for size in sizes:
        models = (build(family, config, Placement(LoneRank(rank, size)), torch.bfloat16) for rank in range(size))
        # Ranks whose parameters have the same shapes make the same calls.
        for model in {tuple(p.shape for p in model.parameters()): model for model in models}.values():
            calls |= dict.fromkeys(_calls_of(model))
    return list(calls)


def _calls_of(model):
    """The trials that match the kernels of a decode step, which runs on the meta device to find them."""
    calls = []

    def note(name, arguments, result):
        calls.append((name, arguments))
        return result

    def packer(weight, bias):
        outputs, inputs = weight.shape
        return lambda x: note("product", (inputs, outputs, bias is not None), x.new_empty(*x.shape[:-1], outputs))

    def paged_attention(queries, cache, paging, scale, window=None):
        arguments = queries.shape[1], cache.shape[2] // 2, queries.shape[2], window, paging is batch.cross, 3, 700
        return note("attention", arguments, queries.flatten(1))

    def rotate_and_store(qkv, rotation, cache, slots):
        heads, kv_heads = qkv.shape[1] - cache.shape[2], cache.shape[2] // 2
        arguments = heads, kv_heads, qkv.shape[2], rotation.cos.shape[-1], rotation.interleaved
        return note("rotation", arguments, qkv[:, :heads])

    stand_ins = {
        "paged_attention": paged_attention,
        "rotate_and_store": rotate_and_store,
        "rotate": lambda heads, rotation: None,  # The trial of `rotate_and_store` runs it too.
        "add_rms_norm": lambda x, *_: note("norm", (x.shape[-1],), (x, x)),
        "gated": lambda x, activation: note("gated", (x.shape[-1] // 2, activation), x.chunk(2, -1)[0]),
        "experts": lambda x, _, down, chosen, __, act: note("experts", (*down.shape, chosen.shape[1], act), x),
    }
    for module in model.to("meta").modules():
        if isinstance(module, Linear):
            module.pack(packer)
    for module in model.modules():
        if isinstance(module, Derived):
            module.derive()
    spec, one = model.cache_spec, torch.zeros(1, dtype=torch.int64, device="meta")
    caches = one.new_empty(spec.layers, 1, BLOCK_SIZE, 2 * spec.kv_heads, spec.head_dim, dtype=torch.bfloat16)
    paging, cross = (Paging(one, one[None], one.repeat(2), one, one, [1], [1]) for _ in range(2))
    batch = Batch(one, one.expand(model.position_axes, 1), one, caches.unbind(), paging)
    batch.cross = cross if model.cross_attends else None
    with mock.patch.multiple(kernels, **stand_ins), torch.no_grad():
        model.logits(model(batch, None))
    return calls


def _run(dtype, calls):
    prepare_gpu(GPU, needs_triton=True)
    trials, failures = Trials(GPU, dtype), []
    for name, arguments in calls:
        try:
            assert_agree(getattr(trials, name)(*arguments))
        except Exception as error:
            failures.append(f"{name}{arguments}: {type(error).__name__}: {str(error)[-400:]}")
    assert not failures, "\n".join([f"{len(failures)} of {len(calls)} shapes", *failures])
    return f"{len(calls)} shapes of {len({name for name, _ in calls})} kernels"
