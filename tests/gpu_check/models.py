"""The model that is timed, its workloads, and a rank without peers."""

import io
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from PIL import Image

from shardline.cluster.bench.workloads import Inputs, Workload
from shardline.models.parallel.group import Group


class LoneRank(Group):
    """One rank of several, whose collectives keep their shapes and exchange nothing."""

    def all_gather(self, tensor, sizes, dim=-1):
        shape = list(tensor.shape)
        shape[dim] = sum(sizes) - sizes[self.rank]
        return torch.cat([tensor, tensor.new_zeros(shape)], dim)


def has_fp8(job):
    return job.on_gpu and torch.cuda.get_device_capability() >= (8, 9)


@contextmanager
def llava_folder(job):
    """LLaVA-1.5-7B's config and image size with a toy tokenizer and no weights. A rehearsal keeps the tiny config."""
    from tests.families.llava import SUBJECT

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config, processor = SUBJECT.parts(folder)
        config.save_pretrained(folder)
        if job.on_gpu:
            published = SUBJECT.published_config() | {"image_token_index": config.image_token_id}
            (folder / "config.json").write_text(json.dumps(published))
            processor.image_processor = type(processor.image_processor)(
                size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}
            )
        processor.save_pretrained(folder)
        yield folder


def workloads(job):
    """A warm-up, one stream, and many clients. Every request has a new image."""
    inputs, (tokens, clients) = Inputs(seed=0), (128, 64) if job.on_gpu else (6, 3)

    def workload(tokens, clients, each):
        requests = [[inputs.conversation(1)[0] for _ in range(each)] for _ in range(clients)]
        return Workload(f"{clients} clients", tokens, requests)

    return workload(4, clients // 3, 2), workload(tokens, 1, 5), workload(tokens, clients, 3)


def conversation_of(messages):
    """A workload's request, with its image decoded."""
    return [(message["role"], [_decoded(part) for part in message["content"]]) for message in messages]


def _decoded(part):
    return part if isinstance(part, str) else Image.open(io.BytesIO(part["image"])).convert("RGB")
