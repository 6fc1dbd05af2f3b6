"""The command that serves until it is stopped."""

import asyncio
import contextlib
import logging
import os
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from shardline.cluster.cli.options import FILE, group, model_options
from shardline.cluster.config import ClusterConfig, ModelSpec, ServerSettings

log = logging.getLogger("shardline")

server_options = group(
    "server",
    ServerSettings,
    host={"default": ServerSettings.host, "show_default": True},
    port={"type": click.IntRange(0, 65535), "default": ServerSettings.port, "show_default": True},
    http_port={"type": click.IntRange(0, 65535), "help": "Also serve the OpenAI API, /metrics and /health here."},
    ray_address={"help": "Join this Ray cluster, and start none."},
    no_auth={"is_flag": True, "help": "Listen beyond loopback without API keys."},
    tls_cert={"type": FILE, "help": "The server's certificate chain, as PEM."},
    tls_key={"type": FILE},
    tls_client_ca={"type": FILE, "help": "Require client certificates from this authority."},
    drain_seconds={"type": float, "help": "How long requests may go on after SIGTERM."},
)


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option("--config", "config_path", type=FILE, help="A YAML file of models and limits, in place of MODEL.")
@model_options
@server_options
def serve(models: tuple[str, ...], config_path: Path | None, settings: dict[str, Any], server: ServerSettings) -> None:
    """Serve each MODEL, a Hugging Face id or a folder, until stopped.

    Keys come from SHARDLINE_API_KEYS, separated by commas, and SHARDLINE_ADMIN_KEY.
    """
    if config_path and (models or settings):
        raise click.UsageError("With --config, models and their settings belong in the file.")
    if not (config_path or models or server.ray_address):
        raise click.UsageError("Give a MODEL or --config.")
    if config_path:
        from shardline.cluster.config_file import read_config

        config = read_config(config_path)
    else:
        config = ClusterConfig(models=tuple(ModelSpec(model=model, **settings).anchored() for model in models))
    api_keys = tuple(os.environ.get("SHARDLINE_API_KEYS", "").replace(",", " ").split())
    server = replace(server, api_keys=api_keys, admin_key=os.environ.get("SHARDLINE_ADMIN_KEY", "").strip() or None)

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    # Not asyncio.run, whose handler for Ctrl-C would wait for a download to end.
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.new_event_loop().run_until_complete(_serve(config, server))


async def _serve(config: ClusterConfig, settings: ServerSettings) -> None:
    from shardline.cluster.server import Server

    server, serving = Server(config, settings), asyncio.current_task()
    assert serving
    async with server.running():
        # A second signal cancels the drain.
        for stop in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop, serving.cancel)
        for name, cause in (await server.until_ready()).items():
            log.error("%s could not start, and will be tried again. %s", name, cause)
        if server.http_url:
            log.info("HTTP is on %s", server.http_url)
        log.info("Serving on %s", server.address)
        await server.serve_forever()
