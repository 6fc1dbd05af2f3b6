"""Commands that estimate and measure."""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from shardline.cluster.cli.options import connection
from shardline.cluster.cli.table import table
from shardline.models.errors import SetupError

GIB = 2**30
WORKLOADS = ("single", "caption", "chat", "decode")


@click.command()
@click.argument("model")
@click.option("--gpus", type=click.IntRange(1), required=True)
@click.option("--gpu-memory", type=click.FloatRange(0, min_open=True), required=True, help="Of one GPU, in GiB.")
def plan(model: str, gpus: int, gpu_memory: float) -> None:
    """Recommend a shape for MODEL on some GPUs.

    Shows the weights and KV cache for each rank in every workable shape. Reads only the model's config.
    """
    from shardline.cluster.planning import recommend, workable_shapes
    from shardline.models.loading.hub import locate

    shapes = list(workable_shapes(locate(model, weights=False), gpus, gpu_memory * GIB))
    if not shapes:
        raise SetupError(f"{model} does not fit on {gpus} GPU(s) of {gpu_memory:g} GiB in any shape.")
    rows = [
        (s.tp, s.pp, s.replicas, f"{s.weight_bytes / GIB:.1f}", f"{s.cache_bytes / GIB:.1f}", f"{s.cache_tokens:,}")
        for s in shapes
    ]
    click.echo(table([("TP", "PP", "replicas", "weights GiB/rank", "KV GiB/rank", "KV tokens/replica"), *rows]))
    best = recommend(shapes)
    click.echo(f"\nRecommended: --tp {best.tp} --pp {best.pp} --replicas {best.replicas}")


@click.command()
@click.option("--workload", "names", multiple=True, type=click.Choice(WORKLOADS), help="By default, all.")
@click.option("--model", default="", help="Needed when several are served, and by most OpenAI endpoints.")
@click.option("--openai", metavar="URL", help="Measure this OpenAI endpoint, such as http://127.0.0.1:8000/v1.")
@click.option("--clients", multiple=True, type=click.IntRange(1), help="In place of a workload's own; repeat to sweep.")
@click.option("--images", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Photographs to crop.")
@click.option("--seed", type=int, help="Fixes the inputs. By default they are new, so that no cache knows them.")
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write the results here.")
@click.option(
    "--chart", type=click.Path(dir_okay=False, path_type=Path), help="Draw latency against throughput, as SVG."
)
@connection("SHARDLINE_API_KEY", dict)
def bench(
    names: tuple[str, ...],
    model: str,
    openai: str | None,
    clients: tuple[int, ...],
    images: Path | None,
    seed: int | None,
    json_path: Path | None,
    chart: Path | None,
    client: dict[str, Any],
) -> None:
    """Measure a running server.

    Shows output tokens a second, time to the first token, and time between tokens.
    """
    from shardline.cluster.bench import driver, report, targets, workloads

    inputs = workloads.Inputs(seed, images)

    async def measure() -> list[driver.Result]:
        opened = targets.openai(openai, model, client.get("api_key")) if openai else targets.grpc(model, **client)
        async with opened as target:
            await driver.measure(target, workloads.warm_up(inputs))
            runs = [(name, count) for name in names or WORKLOADS for count in clients or [None]]
            return [await driver.measure(target, workloads.build(name, inputs, count)) for name, count in runs]

    results = asyncio.run(measure())
    click.echo(table(report.rows(results)))
    if json_path:
        json_path.write_text(json.dumps([asdict(result) for result in results], indent=2) + "\n")
    if chart:
        chart.write_text(report.chart(results))
