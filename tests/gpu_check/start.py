"""Times a rank's start: the load of a large float16 file, and the checks that the rank makes of itself."""

import json
import time

import torch
from safetensors.torch import save_file

from shardline.models.contract.model import Placement
from shardline.models.loading.loader import build, load_model, tensor_shapes
from shardline.models.loading.precision import choose_precision
from shardline.models.registry import identify
from shardline.workers.local import local_engine
from tests.gpu_check.job import Row
from tests.gpu_check.models import GPU, llava_folder, timed_settings

LOADED_LAYERS = 8
"""A quarter of LLaVA-1.5-7B's layers makes a file of 4.4 GB, which is quick enough to write."""


@torch.inference_mode()
def load(job):
    """Load as bfloat16, so that every value is converted. The file has just been written, so the disk plays no part."""
    torch.cuda.set_device(GPU)
    with llava_folder(job) as folder, job.row("start: load of a float16 file") as row:
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["num_hidden_layers"] = LOADED_LAYERS
        (folder / "config.json").write_text(json.dumps(config))
        shapes = tensor_shapes(build(*identify(folder), Placement(), torch.float16))
        tensors = {name: torch.randn(shape, device=GPU).half().cpu() for name, shape in shapes.items()}
        save_file(tensors, folder / "model.safetensors")

        began = time.perf_counter()
        model = load_model(folder, Placement(), GPU, choose_precision("bfloat16", GPU))
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        assert model.embed_tokens.weight.cpu().equal(tensors["embed_tokens.weight"].bfloat16())
        row.measured(sum(tensor.nbytes for tensor in tensors.values()) / seconds / 1e9, "GB/s", at_least=1.5)


def phases(job):
    """Start at LLaVA-1.5-7B's shape, with the kernels that an earlier job has compiled."""
    with llava_folder(job) as folder, local_engine(timed_settings(job, folder), [GPU]) as engine:
        shard = engine.shard
        for fact in shard.describe().split("; ")[3:]:
            job.report(Row("start: chose", fact))
        with job.row("start: every fast path passed its check") as row:
            assert not shard.fallbacks.causes, " ".join(shard.fallbacks.sentences())
            row.passed()
        for phase, seconds in shard.progress.seconds.items():
            job.report(
                Row(f"start: {phase}").measured(seconds, "s", at_most=2 if phase == "checking kernels" else None)
            )
