"""Commands that change and show what a running cluster serves."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from shardline.cluster.cli.options import connection, model_options, shape_options
from shardline.cluster.cli.table import table
from shardline.cluster.client import Client
from shardline.protos import admin_pb2

as_admin = connection("SHARDLINE_ADMIN_KEY")


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every second.")
@as_admin
def status(watch: bool, client: Client) -> None:
    """Show the models, their replicas and ranks, and the load."""
    while True:
        text = "\n\n".join(map(_describe, client.status())) or "No model is served."
        if not watch:
            return click.echo(text)
        click.clear()
        click.echo(text)
        time.sleep(1)


@click.command()
@click.argument("model")
@click.option("--name", help="What requests call it, if not MODEL.")
@click.option("--adapter-of", metavar="BASE", help="MODEL is the folder of a LoRA adapter for this served model.")
@model_options
@as_admin
def load(model: str, name: str | None, adapter_of: str | None, settings: dict[str, Any], client: Client) -> None:
    """Start serving MODEL, and wait until it answers."""
    source = str(Path(model).resolve()) if Path(model).is_dir() else model
    if adapter_of is None:
        click.echo(_describe(client.load(source, name=name or model, **settings)))
    elif settings:
        raise click.UsageError("An adapter has its base model's settings, and takes none of its own.")
    else:
        click.echo(_describe(client.load_adapter(name or model, source, model=adapter_of)))


@click.command()
@click.argument("model")
@as_admin
def unload(model: str, client: Client) -> None:
    """Stop serving MODEL, a model or an adapter. Requests under way may end."""
    client.unload(model)


@click.command()
@click.argument("model", default="")
@shape_options
@as_admin
def scale(model: str, shape: dict[str, Any], client: Client) -> None:
    """Change MODEL's shape while it serves."""
    if not shape:
        raise click.UsageError("Give --tp, --pp or --replicas.")
    click.echo(_describe(client.scale(model, **shape)))


def _describe(model: admin_pb2.ModelStatus) -> str:
    ready = sum(replica.state == "ready" for replica in model.replicas)
    lines = [
        f"{model.name}: TP {model.tp}, PP {model.pp}, {ready} of {model.wanted_replicas} replicas ready, "
        f"{model.requests} requests, {model.restarts} restarts"
    ]
    lines += [f"adapter {name}: {folder}" for name, folder in sorted(model.adapters.items())]
    if model.last_error:
        lines.append(f"last failure: {model.last_error}")
    if model.replicas:
        heading = ["replica", "state", "shape", "running", "waiting", "KV", "ranks"]
        lines.append(table([heading, *map(_row, model.replicas)]))
    for replica in model.replicas:
        lines += [f"{replica.id}: {fact}" for fact in (replica.summary, *replica.fallbacks) if fact]
    return "\n".join(lines)


def _row(replica: admin_pb2.ReplicaStatus) -> Iterable[object]:
    ranks = ", ".join(f"{rank.host} {rank.device} pid {rank.pid}" for rank in replica.ranks)
    used = f"{replica.used_blocks / replica.total_blocks:.0%}" if replica.total_blocks else ""
    shape = f"{replica.tp}x{replica.pp}"
    return replica.id, replica.state, shape, replica.running, replica.waiting, used, replica.detail or ranks
