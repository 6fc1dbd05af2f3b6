"""One rank of a replica: its collectives, its slice of the model, and its runner."""

from collections.abc import Iterator
from pathlib import Path

import torch

from shardline.models import kernels
from shardline.models.contract.blocks import BLOCK_SIZE
from shardline.models.contract.model import Placement
from shardline.models.loading.loader import load_model
from shardline.models.loading.precision import precision_for
from shardline.models.loading.versions import locate_version, unchanged
from shardline.models.parallel.group import Group
from shardline.models.registry import identify
from shardline.workers.collectives.distributed import can_be_captured
from shardline.workers.collectives.team import Team, connect
from shardline.workers.execution.cache import allocate_cache
from shardline.workers.execution.runner import Runner
from shardline.workers.settings import EngineSettings
from shardline.workers.startup.fallbacks import Fallbacks
from shardline.workers.startup.gemv_timing import choose_gemv
from shardline.workers.startup.gpu import prepare_gpu
from shardline.workers.startup.graph_check import READ_ON_THE_HOST, capture_graphs
from shardline.workers.startup.kernel_check import choose_kernels
from shardline.workers.startup.memory import choose_limits, size_cache
from shardline.workers.startup.progress import Progress
from shardline.workers.startup.rehearsal import Rehearsal


class Shard:
    @torch.inference_mode()
    def __init__(
        self,
        settings: EngineSettings,
        team: Team,
        device: torch.device,
        node: str = "",
        progress: Progress | None = None,
    ) -> None:
        """Start the rank, telling `progress` of each phase. Every rank of the team calls this at once."""
        self.settings, self.team, self.device = settings, team, device
        self.fallbacks = Fallbacks(team.exchange)
        self.progress = progress = progress or Progress()
        self._kernels = "PyTorch kernels"

        progress.enter("preparing the device")
        if device.type == "cuda":
            prepare_gpu(device, needs_triton=settings.triton_kernels)
        elif settings.dtype in ("auto", "float32"):
            self._compile_for_cpu()

        # The options are checked on the small files, so that a mistake does not cost a download of the weights.
        self.folder = self.locate(weights=False)
        family, config = identify(self.folder)
        precision = precision_for(self.folder, family, config, device, settings.dtype, settings.quantize)
        self.precision, like = precision, torch.empty(0, dtype=precision.dtype, device=device)
        team.wait_for_all()

        progress.enter("connecting")
        token = like.new_empty(config.text_config.hidden_size)
        group, pipe = connect(team, settings, node, token, self.fallbacks)

        tower_group = group if settings.encoder_parallel == "tensor" else Group()
        placement = Placement(group, tower_group, team.rank // settings.tp, settings.pp)
        with unchanged(self.folder):
            progress.enter("finding the weights")
            self.locate(weights=not settings.random_weights)
            progress.enter("loading weights")
            self.model = load_model(self.folder, placement, device, precision, settings.random_weights, progress.tick)
        team.wait_for_all()

        limits = choose_limits(settings, self.model, like)
        rehearsal = Rehearsal(self.model, like, limits, pipe)
        in_triton = self._choose_gpu_kernels(rehearsal) if like.is_cuda else set()

        progress.enter("sizing the KV cache")
        cached = precision.cache or precision.dtype
        self.limits = size_cache(settings, self.model, like, cached, limits, rehearsal, team)
        cache = allocate_cache(self.model.cache_spec, self.limits.blocks, like.to(cached))
        self.runner = Runner(self.model, like, cache, self.limits, pipe)

        if settings.cuda_graphs and in_triton >= READ_ON_THE_HOST and can_be_captured(group):
            progress.enter("capturing graphs")
            capture_graphs(self.runner, cache, self.limits, self.fallbacks, progress)
        progress.enter("ready")

    def locate(self, weights: bool) -> Path:
        """Return the folder of the model's declared version, or raise SetupError if its files have changed."""
        return locate_version(self.settings.model, self.settings.version, weights, self.progress.note_download)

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

    def describe(self) -> str:
        """Say in one line what the replica runs on, and with which fast paths."""
        settings, limits, on_gpu = self.settings, self.limits, self.device.type == "cuda"
        facts = [
            torch.cuda.get_device_name(self.device) if on_gpu else "CPU",
            f"TP {settings.tp}, PP {settings.pp}",
            self.precision.name,
            self._kernels,
        ]
        if on_gpu:
            facts.append("CUDA graphs" if self.runner.graphs else "no CUDA graphs")
        if settings.tp > 1:
            facts.append(f"collectives over {self.model.placement.group.transport}")
        facts += [f"context {limits.context:,} tokens", f"KV cache {(limits.blocks - 1) * BLOCK_SIZE:,} tokens"]
        if settings.version:
            facts.append(f"version {settings.version}")
        return "; ".join(facts)

    def _compile_for_cpu(self) -> None:
        """Compile before the weights load, since only the compiled kernels can use packed weights at speed."""
        failures = {}
        try:
            kernels.compile_for_cpu()
        except Exception as error:
            failures["the compiled CPU kernels"] = error
        if self.fallbacks.share(failures):
            kernels.use_on_cpu({})
        if kernels.is_compiled_for_cpu():
            self._kernels = "Numba kernels"

    def _choose_gpu_kernels(self, rehearsal: Rehearsal) -> set[str]:
        """Return the names of the kernels that run in Triton from now on."""
        if not self.settings.triton_kernels:
            kernels.use_on_gpu({})
            return set()
        self.progress.enter("checking kernels")
        in_triton = choose_kernels(rehearsal, self.fallbacks, self.progress)
        self._kernels = "Triton kernels"
        if "gemv" in in_triton:
            self._kernels += f", {choose_gemv(self.model, self.team)}"
        return in_triton
