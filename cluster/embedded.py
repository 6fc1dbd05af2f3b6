"""A whole cluster inside a Python program."""

import atexit
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any, Self

from shardline.cluster.client import Client
from shardline.cluster.composing import Conversation, Files
from shardline.cluster.config import ModelSpec
from shardline.models.errors import SetupError
from shardline.protos import inference_pb2 as pb


class Cluster:
    """Starts Ray, the ranks and a gateway on a free loopback port, and returns when the model answers.

    All run in processes of their own, so the caller's is left as it was, and may use a Ray or a torch of its own.
    `settings` are the keys that a model has in the config file, such as `tp`, `replicas` and `dtype`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        spec = ModelSpec(model=os.fspath(model), **settings).anchored()
        # The child must find Shardline wherever this process did.
        search_path = [*filter(None, [os.environ.get("PYTHONPATH")]), *sys.path]
        server = subprocess.Popen(
            [sys.executable, "-m", "shardline.cluster.embedded_server"],
            env={"GRPC_VERBOSITY": "NONE", **os.environ, "PYTHONPATH": os.pathsep.join(search_path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,  # Ctrl-C is the caller's to handle.
        )
        self._stop = partial(_stop, server)
        atexit.register(self._stop)
        try:
            self.address = _address_of(server, spec)
        except BaseException:
            self._close_server()
            raise
        self.client = Client(self.address)

    def generate(
        self,
        prompts: Sequence[Conversation],
        images: Sequence[Files | None] | None = None,
        *,
        seed: int | None = None,
        max_batch_size: int = 64,
        **request: Any,
    ) -> list[pb.GenerateResponse]:
        """An answer to each prompt, in order. `images` has an entry for each prompt: one image, several, or None.

        Prompt i is sampled with `seed + i`, so repeated prompts differ, and the batch size does not change the answers.
        """
        if isinstance(prompts, str):
            raise TypeError("prompts is a list; for one prompt, use cluster.client.generate.")
        if images is not None and len(images) != len(prompts):
            raise ValueError(f"There are {len(prompts)} prompts but {len(images)} entries in images.")

        def answer(index: int) -> pb.GenerateResponse:
            own = {"images": images and images[index], "seed": None if seed is None else seed + index}
            return self.client.generate(prompts[index], **own, **request)

        callers = ThreadPoolExecutor(max_batch_size)
        try:
            return list(callers.map(answer, range(len(prompts))))
        finally:
            callers.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self.client.close()
        self._close_server()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _close_server(self) -> None:
        atexit.unregister(self._stop)
        self._stop()


def _address_of(server: "subprocess.Popen[str]", spec: ModelSpec) -> str:
    """Tell a new server its model, and wait for its address."""
    assert server.stdin
    assert server.stdout
    print(json.dumps(asdict(spec)), file=server.stdin, flush=True)
    reply: dict[str, str] = json.loads(server.stdout.readline() or "{}")
    if "address" not in reply:
        raise SetupError(reply.get("error", "The cluster's process ended as it started; its error is above."))
    return reply["address"]


def _stop(server: "subprocess.Popen[str]") -> None:
    if server.returncode is None:
        server.communicate("stop\n")  # Closing the pipe would not do, if the caller has forked since.
