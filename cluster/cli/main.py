"""The entry point. Commands import Ray and torch only if they need them."""

import os
import signal
import sys

import click

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Read as gRPC loads. Its log only repeats our errors, less clearly.

from shardline.cluster.cli import admin, asking, measuring, serving
from shardline.cluster.client import ShardlineError
from shardline.models.errors import InputError, SetupError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="shardline")
def shardline() -> None:
    """A tensor-parallel serving cluster for multimodal models."""


for command in (
    *(asking.run, serving.serve, asking.ask),
    *(admin.status, admin.load, admin.unload, admin.scale),
    *(measuring.plan, measuring.bench),
):
    shardline.add_command(command)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        shardline()
    except (InputError, SetupError, ShardlineError, OSError) as error:
        sys.exit(f"Error: {error}")
