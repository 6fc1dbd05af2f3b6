"""Commands that print one answer."""

from functools import partial
from typing import Any

import click
from google.protobuf.json_format import MessageToJson

from shardline.cluster.cli.options import connection, model_options, question_options
from shardline.cluster.client import Client

_as_line = partial(
    MessageToJson, preserving_proto_field_name=True, indent=None, always_print_fields_with_no_presence=True
)


@click.command()
@click.argument("model")
@click.argument("prompt")
@question_options
@model_options
def run(model: str, prompt: str, request: dict[str, Any], settings: dict[str, Any]) -> None:
    """Start a private cluster, stream one answer from MODEL, and stop.

    With --lora, the adapter answers.
    """
    from shardline.cluster.embedded import Cluster

    if len(adapters := list(settings.get("lora", ()))) > 1:
        raise click.UsageError("run answers with one adapter at most.")
    with Cluster(model, **settings) as cluster:
        _print_answer(cluster.client, prompt, request | {"model": "".join(adapters)})


@click.command()
@click.argument("prompt")
@click.option("--model", default="", help="Needed when several are served.")
@question_options
@connection("SHARDLINE_API_KEY")
def ask(prompt: str, model: str, request: dict[str, Any], client: Client) -> None:
    """Stream one answer from a running server."""
    _print_answer(client, prompt, request | {"model": model})


def _print_answer(client: Client, prompt: str, request: dict[str, Any]) -> None:
    has_begun = False
    for delta in client.stream(prompt, **request):
        if request.get("logprobs") is not None:
            for token in delta.logprobs:
                click.echo(_as_line(token))
            continue
        text = delta.text if has_begun else delta.text.lstrip()
        has_begun |= bool(text)
        click.echo(text, nl=bool(delta.finish_reason))
