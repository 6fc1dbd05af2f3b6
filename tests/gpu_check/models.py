"""The model that is timed, its workloads, and a rank without peers."""

import io
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from PIL import Image

from shardline.cluster.bench.workloads import Inputs, Workload
from shardline.models.loading.precision import fp8_obstacle
from shardline.models.parallel.group import Group
from shardline.workers.settings import EngineSettings

GPU = torch.device("cuda:0")
TOY_LIMITS = {"cache_tokens": 4096, "max_batch": 4, "step_tokens": 160, "step_patches": 256}


class LoneRank(Group):
    """One rank of several, whose collectives keep their shapes and exchange nothing."""

    def all_gather(self, tensor, sizes, dim=-1):
        shape = list(tensor.shape)
        shape[dim] = sum(sizes) - sizes[self.rank]
        return torch.cat([tensor, tensor.new_zeros(shape)], dim)


def has_fp8():
    return not fp8_obstacle(torch.cuda.get_device_capability())


def write_tiny(family, folder):
    """Write a family's tiny checkpoint, also on a machine without num2words."""
    from transformers.models.smolvlm import processing_smolvlm

    from tests.families import SUBJECTS

    # SmolVLM's processor only spells a count of frames with it, and the engine and its reference share that processor.
    processing_smolvlm.num2words = processing_smolvlm.num2words or str
    return SUBJECTS[family].write(folder)


def timed_settings(job, folder, **more):
    limits = TOY_LIMITS if job.is_simulated else {}
    return EngineSettings(model=str(folder), random_weights=True, dtype="bfloat16", **limits | more)


@contextmanager
def llava_folder(job):
    """LLaVA-1.5-7B's config and image size with a toy tokenizer and no weights. A simulation keeps the tiny config."""
    from tests.families.llava import SUBJECT

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config, processor = SUBJECT.parts(folder)
        config.save_pretrained(folder)
        if not job.is_simulated:
            published = SUBJECT.published_config() | {"image_token_index": config.image_token_id}
            (folder / "config.json").write_text(json.dumps(published))
            processor.image_processor = type(processor.image_processor)(
                size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}
            )
        processor.save_pretrained(folder)
        yield folder


def workloads(job):
    """A warm-up, one stream, and many clients. Every request has a new image."""
    inputs, (tokens, clients) = Inputs(seed=0), (6, 3) if job.is_simulated else (128, 64)

    def workload(tokens, clients, each):
        requests = [[inputs.conversation(1)[0] for _ in range(each)] for _ in range(clients)]
        return Workload(f"{clients} clients", tokens, requests)

    return workload(4, clients // 3, 2), workload(tokens, 1, 5), workload(tokens, clients, 3)


def conversation_of(messages):
    """A workload's request, with its image decoded."""
    return [(message["role"], [_decoded(part) for part in message["content"]]) for message in messages]


def _decoded(part):
    return part if isinstance(part, str) else Image.open(io.BytesIO(part["image"])).convert("RGB")
