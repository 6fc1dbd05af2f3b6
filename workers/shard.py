"""One rank of a replica: its collectives, its slice of the model, and its runner."""

from collections.abc import Iterator

import torch

from shardline.models import kernels
from shardline.models.contract.model import Placement
from shardline.models.loading.hub import locate
from shardline.models.loading.loader import load_model
from shardline.models.loading.precision import choose_precision
from shardline.models.loading.quantized import Scheme, read_scheme
from shardline.models.parallel.group import Group
from shardline.workers.collectives.distributed import can_be_captured
from shardline.workers.collectives.team import Team, connect
from shardline.workers.execution.graphs import CudaRecorder, Recorder
from shardline.workers.execution.memory import allocate_cache, choose_limits
from shardline.workers.execution.runner import Runner
from shardline.workers.settings import EngineSettings, Quantize


class Shard:
    @torch.inference_mode()
    def __init__(
        self, settings: EngineSettings, team: Team, device: torch.device, node: str = "", record: Recorder | None = None
    ) -> None:
        """Every rank of the team calls this at once. `record` stands in for CUDA graphs."""
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            _set_up_gpu(device)
        self.settings, self.team, self.device = settings, team, device
        self.folder = folder = locate(settings.model, weights=not settings.random_weights)
        precision = choose_precision(settings.dtype, device, choose_quantize(settings, read_scheme(folder), device))
        group, pipe = connect(team, settings.tp, node, device)
        tower_group = group if settings.encoder_parallel == "tensor" else Group()
        placement = Placement(group, tower_group, team.rank // settings.tp, settings.pp)
        self.model = load_model(folder, placement, device, precision, settings.random_weights)

        like = torch.empty(0, dtype=precision.dtype, device=device)
        cached = precision.cache or precision.dtype
        self.limits = choose_limits(settings, self.model, like, cached, team)
        cache = allocate_cache(self.model.cache_spec, self.limits.blocks, like.to(cached))
        if device.type == "cuda" and settings.cuda_graphs and can_be_captured(group):
            record = record or CudaRecorder()
        self.runner = Runner(self.model, like, cache, self.limits, pipe, record)

    def follow(self) -> Iterator[None]:
        """Run rank 0's plans for ever, yielding before each."""
        (leader,) = self.team.channels
        reports = self.team.rank == self.settings.ranks - self.settings.tp
        while True:
            plan = leader.receive()
            yield
            pending = self.runner.launch(plan)
            if reports:
                leader.send(pending())


def choose_quantize(settings: EngineSettings, scheme: Scheme | None, device: torch.device) -> Quantize | None:
    """An FP8 checkpoint stays 8-bit on a GPU that multiplies in FP8, unless the settings name a format."""
    if settings.quantize or settings.dtype != "auto" or not scheme or not scheme.is_fp8 or device.type != "cuda":
        return settings.quantize
    return "fp8" if torch.cuda.get_device_capability(device) >= (8, 9) else None


def _set_up_gpu(device: torch.device) -> None:
    from shardline.models.kernels.gpu import TRITON

    kernels.use_on_gpu(TRITON)
    torch.cuda.set_device(device)
    torch.backends.cudnn.allow_tf32 = False
    # cuDNN's attention builds a plan for each new shape, which would stall the step that first has that many images.
    torch.backends.cuda.enable_cudnn_sdp(False)
