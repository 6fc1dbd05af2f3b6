"""Joins a Ray cluster, or starts a private one that stays on loopback and calls nothing outside."""

import asyncio
import contextlib
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile

import ray
from ray._private import ray_constants, worker

from shardline.models.errors import SetupError

log = logging.getLogger(__name__)

NAMESPACE = "shardline"
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Without it, Ray rewrites 127.0.0.1 to the outside interface.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "false",
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "false",
}


class RayCluster:
    def __init__(self, address: str | None) -> None:
        """Without an address, a head starts in the background."""
        self._address = address
        self._head: subprocess.Popen[str] | None = None
        if address is None:
            # Given a token, Ray does not write one to the user's home.
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            os.environ["RAY_AUTH_MODE"] = "token"
            ray_constants.ENABLE_RAY_CLUSTER = False
            # Short, because socket paths under it may not pass about 100 bytes.
            self._folder = tempfile.mkdtemp(prefix="shardline-", dir="/tmp")
            self._head = subprocess.Popen(
                [sys.executable, "-m", "shardline.cluster.control.head", self._folder],
                env={"NCCL_SOCKET_IFNAME": "lo", **os.environ, **PRIVATE},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                # Ctrl-C must reach the gateway alone, so that it can drain. Niceness counts only within a session.
                process_group=0,
            )

    def connect(self) -> None:
        address = self._head.stdout.readline().strip() if self._head and self._head.stdout else self._address
        if not address:
            raise SetupError("The embedded Ray cluster did not start; its error is above.")
        # Ray would print a paragraph on standard output, amid an answer, for each rank that ends. Status has the cause.
        worker.print_to_stdstream = lambda data, ignore_prefix: log.debug("%s", data["lines"])
        try:
            ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise SetupError(f"Could not join the Ray cluster at {address}: {str(error).splitlines()[0]}") from None

    async def until_lost(self) -> str:
        """Wait until a part of the embedded Ray has died, and return its name. Another's Ray is never known to have."""
        if not self._head or not self._head.stdout:
            return await asyncio.Future[str]()
        loop, has_output = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._head.stdout, has_output.set)
        try:
            await has_output.wait()
        finally:
            loop.remove_reader(self._head.stdout)
        return self._head.stdout.readline().strip() or "head process"

    def close(self) -> None:
        ray.shutdown()
        if self._head:
            self._head.communicate()
            # A head that was killed has left its group and its files behind. Ray's workers end with their raylet.
            if self._head.returncode:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._head.pid, signal.SIGKILL)
                shutil.rmtree(self._folder, ignore_errors=True)
