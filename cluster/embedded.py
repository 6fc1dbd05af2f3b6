"""A whole cluster inside a Python program."""

import asyncio
import atexit
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from shardline.cluster.client import Client
from shardline.cluster.composing import Conversation, Files
from shardline.cluster.config import ClusterConfig, ModelSpec, ServerSettings
from shardline.cluster.server import Server
from shardline.models.loading.hub import locate
from shardline.protos import inference_pb2 as pb


class Cluster:
    """Starts Ray, the ranks and a gateway on a free loopback port, and returns when the model answers.

    `settings` are the keys that a model has in the config file, such as `tp`, `replicas` and `dtype`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        spec = ModelSpec(model=os.fspath(model), **settings).anchored()
        locate(spec.model, weights=not spec.random_weights)  # Here, where Ctrl-C can interrupt a download.
        self._stopping: Future[None] = Future()
        started: Future[str] = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(spec, started)), daemon=True)
        self._thread.start()
        atexit.register(self._stop)
        try:
            self.address = started.result()
        except BaseException:
            self._stop()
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
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(self) -> None:
        atexit.unregister(self._stop)
        if not self._stopping.done():
            self._stopping.set_result(None)
        self._thread.join()

    async def _serve(self, spec: ModelSpec, started: "Future[str]") -> None:
        serving = asyncio.current_task()
        assert serving
        asyncio.wrap_future(self._stopping).add_done_callback(lambda _: serving.cancel())
        try:
            server = Server(ClusterConfig(models=(spec,)), ServerSettings(port=0, drain_seconds=0))
            async with server.running():
                await server.until_ready()
                started.set_result(server.address)
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            pass
        except Exception as error:
            started.set_exception(error)
