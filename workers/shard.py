"""One rank of a replica: its collectives, its slice of the model, and its runner."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from shardline.models.contract.model import Placement
from shardline.models.loading.hub import locate
from shardline.models.loading.loader import load_model
from shardline.models.loading.precision import choose_precision
from shardline.models.parallel.group import Group
from shardline.models.registry import identify
from shardline.workers.collectives.team import Team, connect
from shardline.workers.execution.memory import allocate_cache, choose_limits
from shardline.workers.execution.runner import Runner
from shardline.workers.settings import EngineSettings


class Shard:
    @torch.inference_mode()
    def __init__(self, settings: EngineSettings, team: Team, device: torch.device, node: str = "") -> None:
        """Every rank of the team calls this at once."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.settings, self.team, self.device = settings, team, device
        folder = locate(settings.model, weights=not settings.random_weights)
        group, pipe = connect(team, settings.tp, node, device)
        tower_group = group if settings.encoder_parallel == "tensor" else Group()
        placement = Placement(group, tower_group, team.rank // settings.tp, settings.pp)
        precision = choose_precision(settings.dtype, device)
        self.model = load_model(folder, placement, device, precision, settings.random_weights)

        like = torch.empty(0, dtype=precision.dtype, device=device)
        limits = choose_limits(settings, identify(folder)[1], self.model, like)
        self.limits = replace(limits, blocks=min(team.exchange(limits.blocks)))
        cache = allocate_cache(self.model.cache_spec, self.limits.blocks, like)
        self.runner = Runner(self.model, cache, self.limits, pipe)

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
