"""The process that holds an embedded Ray head, whose files go in the folder that it is given.

It prints the address. It ends with all of Ray when its standard input closes, which happens however its parent ends, or
when a part of Ray dies, whose name it then prints.
"""

import contextlib
import ctypes
import os
import select
import shutil
import sys

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams

PR_SET_CHILD_SUBREAPER = 36
OBJECT_STORE_BYTES = 128 * 2**20
"""Little, since tensors never pass through Ray."""
WATCH_SECONDS = 0.25


class QuietNode(Node):
    def start_api_server(self, **_: object) -> None:
        """Left out: even with usage statistics off, it asks cloud metadata addresses which cloud it is on."""


def main(folder: str) -> None:
    if sys.platform == "linux":
        # Ray's workers then stay our descendants, to be found and reaped, even after their raylet has died.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        temp_dir=folder,
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
    )
    try:
        node = QuietNode(parameters, head=True, shutdown_at_exit=False, spawn_reaper=False)
        print(node.address, flush=True)
        while not select.select([sys.stdin], [], [], WATCH_SECONDS)[0]:
            # A raylet ends by itself when one of its agents does, so these two stand for all.
            if dead := node.dead_processes():  # type: ignore[no-untyped-call]
                print(dead[0][0], flush=True)
                break
    finally:
        while processes := psutil.Process().children(recursive=True):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(psutil.Process().children())
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
