"""What a replica asks Ray for."""

from dataclasses import dataclass

import ray

from shardline.cluster.config import ModelSpec

# Lets CPU ranks outnumber cores, and still keeps them off nodes that offer none, such as a gateway's.
CORE_SLIVER = 0.01


@dataclass(frozen=True)
class Demand:
    resource: str
    per_rank: float
    ranks: int
    ranks_per_bundle: int

    @classmethod
    def of(cls, spec: ModelSpec) -> "Demand":
        on_gpus = spec.device == "cuda" or (spec.device == "auto" and any(_supply("GPU")))
        resource, per_rank = ("GPU", 1) if on_gpus else ("CPU", spec.cores_per_rank or CORE_SLIVER)
        # A bundle stays on one node, so a stage's ranks share one if any node could hold it.
        fits = spec.tp * per_rank <= max(_supply(resource))
        return cls(resource, per_rank, spec.ranks, spec.tp if fits else 1)

    @property
    def bundles(self) -> list[dict[str, float]]:
        bundle = {self.resource: self.per_rank * self.ranks_per_bundle}
        return [bundle] * (self.ranks // self.ranks_per_bundle)

    @property
    def total(self) -> float:
        return self.ranks * self.per_rank

    @property
    def supply(self) -> float:
        """How much of the resource the cluster has in all."""
        return sum(_supply(self.resource))

    @property
    def reported_free(self) -> float:
        """How much of it Ray says is free. That lags behind what was just taken or given back."""
        return float(ray.available_resources().get(self.resource, 0))

    def shortage(self, free: float) -> str:
        """Say what a replica needs and what there is, as a sentence without its end."""
        unit = "GPU(s)" if self.resource == "GPU" else "CPU core(s)"
        together = (
            f", {self.per_rank * self.ranks_per_bundle:g} to a node" if 1 < self.ranks_per_bundle < self.ranks else ""
        )
        return (
            f"A replica needs {self.total:g} {unit}{together}, "
            f"and the cluster has {self.supply:g}, of which {free:g} are free"
        )

    @property
    def way_out(self) -> str:
        if self.resource == "GPU":
            return "lower --tp, --pp or --replicas, or use --device cpu"
        return "lower --tp, --pp, --replicas or cores_per_rank"


def _supply(resource: str) -> list[float]:
    return [node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"]]
