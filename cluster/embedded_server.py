"""The process that holds a `Cluster`'s gateway and Ray, since those change much that is global to a process.

It reads a model's spec as a line of JSON, and answers with a line that has its address or its error. It serves until
another line comes or its standard input closes, which happens however its parent ends.
"""

import asyncio
import contextlib
import json
import logging
import os
import sys
from typing import TextIO

from shardline.cluster.config import ClusterConfig, ModelSpec, ServerSettings
from shardline.cluster.control.messages import DOWNLOAD_LOGGER
from shardline.cluster.server import Server
from shardline.models.errors import SetupError


async def serve(spec: ModelSpec, replies: TextIO) -> None:
    serving, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert serving

    def stop() -> None:
        loop.remove_reader(sys.stdin)
        serving.cancel()

    loop.add_reader(sys.stdin, stop)
    server = Server(ClusterConfig(models=(spec,)), ServerSettings(port=0, drain_seconds=0))
    async with server.running():
        await server.until_ready()
        print(json.dumps({"address": server.address}), file=replies, flush=True)
        replies.close()
        await server.serve_forever()


def main() -> None:
    # Whatever a library prints must not be taken for the reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.basicConfig(format="shardline: %(message)s")
    logging.getLogger(DOWNLOAD_LOGGER).setLevel(logging.INFO)
    spec = ModelSpec(**json.loads(sys.stdin.readline()))
    try:
        asyncio.run(serve(spec, replies))
    except SetupError as error:
        if replies.closed:
            sys.exit(f"shardline: {error}")
        print(json.dumps({"error": str(error)}), file=replies, flush=True)


if __name__ == "__main__":
    with contextlib.suppress(asyncio.CancelledError, BrokenPipeError):  # It was told to stop, or its parent has gone.
        main()
