"""Prometheus metrics. Requests are measured as they pass; everything else is read when it is scraped."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardline.cluster.config import ClusterConfig
from shardline.cluster.gateway.budget import Budget
from shardline.cluster.gateway.directory import Directory
from shardline.cluster.gateway.errors import status_of
from shardline.cluster.gateway.gateway import Deltas, Gateway
from shardline.cluster.media.cache import MediaCache
from shardline.protos import admin_pb2
from shardline.protos import inference_pb2 as pb

SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7)]
STATUS_SECONDS = 2.0
"""How long a scrape waits for the controller."""
# Each sums one field of ReplicaStatus over a model's replicas.
REPLICA_GAUGES = {
    "waiting": ("queue_depth", "Requests that wait for a place in a batch."),
    "running": ("batch_size", "Requests in a batch, over all replicas."),
    "used_blocks": ("kv_blocks_used", "KV blocks that requests hold."),
    "total_blocks": ("kv_blocks", "KV blocks in all."),
}
# Each is one field of ReplicaStatus. They are not summed, since a sum would fall whenever a replica left.
REPLICA_COUNTERS = {
    "preemptions": "Times that a request gave up its place in a batch, to be recomputed later.",
    "steps": "Steps that a replica has run.",
    "step_seconds": "The time that those steps took.",
}


class Metrics(Collector):
    def __init__(
        self, directory: Directory, media: MediaCache, status: Callable[[], Awaitable[admin_pb2.GetStatusResponse]]
    ) -> None:
        self._directory, self._media, self._read_status = directory, media, status
        self._status: admin_pb2.GetStatusResponse | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)
        disable_created_metrics()  # type: ignore[no-untyped-call]

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model", "adapter", *labels], "shardline", registry=self._registry)

        def timer(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["model"], "shardline", registry=self._registry, buckets=SECONDS)

        self.first_token = timer("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.between_tokens = timer("time_between_tokens_seconds", "From one token of an answer to the next.")
        self._duration = timer("request_duration_seconds", "From arrival to the end, of requests that were answered.")
        self._requests = counter("requests", "Requests that have ended, by gRPC status.", "status")
        self._tokens = {
            "prompt_tokens": counter("prompt_tokens", "Tokens in the prompts that were answered."),
            "cached_tokens": counter("cached_tokens", "Of those, the tokens found in the prefix cache."),
            "completion_tokens": counter("completion_tokens", "Tokens generated."),
        }

    @contextlib.contextmanager
    def request(self, name: str) -> Iterator[pb.Usage]:
        """Yields the usage to fill in, which is counted however the request ends."""
        model = self._directory.find(name).name
        adapter = "" if name == model else name
        began, usage, status = time.monotonic(), pb.Usage(), "CANCELLED"
        try:
            yield usage
            status = "OK"
            self._duration.labels(model).observe(time.monotonic() - began)
        except Exception as error:
            status = status_of(error).name
            raise
        finally:
            self._requests.labels(model, adapter, status).inc()
            for field, tokens in self._tokens.items():
                tokens.labels(model, adapter).inc(getattr(usage, field))

    async def scrape(self) -> bytes:
        try:
            self._status = await asyncio.wait_for(self._read_status(), STATUS_SECONDS)
        except Exception:  # The gateway serves without the controller, and its own figures matter most then.
            self._status = None
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        served = self._directory.models
        held = {name: each.requests for name, each in served.items()}
        yield _gauge("requests_in_flight", "Requests that this gateway holds.", held)
        resumed = {name: each.route.resumptions for name, each in served.items()}
        yield _counter("resumptions", "Times that a request lost its replica and was sent again.", resumed)
        cards = {name: each.card for name, each in served.items() if each.would_answer}
        folders = {name: str(card.result().folder) for name, card in cards.items()}
        for kind, meaning, counts in (
            ("hits", "Files that needed no decoding.", self._media.hits),
            ("misses", "Files that were decoded.", self._media.misses),
        ):
            yield _counter(f"media_cache_{kind}", meaning, {name: counts[each] for name, each in folders.items()})

        yield GaugeMetricFamily("shardline_controller_up", "1 if the controller answered.", self._status is not None)
        models = self._status.models if self._status else ()
        for field, (name, meaning) in REPLICA_GAUGES.items():
            sums = {model.name: sum(getattr(replica, field) for replica in model.replicas) for model in models}
            yield _gauge(name, meaning, sums)
        for field, meaning in REPLICA_COUNTERS.items():
            family = CounterMetricFamily(f"shardline_{field}", meaning, labels=["model", "replica"])
            for model in models:
                for replica in model.replicas:
                    family.add_metric([model.name, replica.id], getattr(replica, field))
            yield family
        ready = {model.name: sum(replica.state == "ready" for replica in model.replicas) for model in models}
        yield _gauge("replicas_ready", "Replicas that take requests.", ready)
        yield _gauge("replicas_wanted", "Replicas aimed for.", {model.name: model.wanted_replicas for model in models})
        yield _counter("restarts", "Replicas that failed.", {model.name: model.restarts for model in models})


class MeteredGateway(Gateway):
    """Labels with served names alone, so that no client can add a time series."""

    def __init__(
        self, directory: Directory, media: MediaCache, config: ClusterConfig, budget: Budget, metrics: Metrics
    ) -> None:
        super().__init__(directory, media, config, budget)
        self._metrics = metrics

    async def generate(self, request: pb.GenerateRequest, tenant: bytes) -> Deltas:
        model = self.directory.find(request.model).name
        first, between = self._metrics.first_token.labels(model), self._metrics.between_tokens.labels(model)
        last, has_begun = time.monotonic(), False
        with self._metrics.request(request.model) as usage:
            async with contextlib.aclosing(super().generate(request, tenant)) as deltas:
                async for delta in deltas:
                    now, count = time.monotonic(), len(delta.token_ids)
                    if has_begun:
                        for _ in range(count):
                            between.observe((now - last) / count)
                    else:
                        first.observe(now - last)
                    last, has_begun = now, True
                    usage.completion_tokens += count
                    if delta.finish_reason:
                        usage.CopyFrom(delta.usage)
                    yield delta

    async def transcribe(self, request: pb.TranscribeRequest, tenant: bytes) -> pb.TranscribeResponse:
        with self._metrics.request(request.model) as usage:
            response = await super().transcribe(request, tenant)
            usage.CopyFrom(response.usage)
            return response


def _gauge(name: str, meaning: str, by_model: dict[str, int]) -> Metric:
    return _filled(GaugeMetricFamily(f"shardline_{name}", meaning, labels=["model"]), by_model)


def _counter(name: str, meaning: str, by_model: dict[str, int]) -> Metric:
    return _filled(CounterMetricFamily(f"shardline_{name}", meaning, labels=["model"]), by_model)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, by_model: dict[str, int]) -> Metric:
    for model, value in by_model.items():
        family.add_metric([model], value)
    return family
