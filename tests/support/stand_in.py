"""Replicas that speak the real protocol and compute nothing: the answer counts up from its own length."""

import asyncio

from shardline.cluster import streams
from shardline.cluster.control.messages import Cancel, Endpoint, Missing, Taken
from shardline.workers.collectives.wire import SECRET_BYTES, Address, pack
from shardline.workers.requests import Logprobs, Output
from shardline.workers.settings import Limits
from tests.support.tokenizing import VOCAB

LIMITS = Limits(context=2048, batch=1024, step_tokens=1024, step_patches=1, blocks=9999, media_rows=1)


class StandIn:
    def __init__(self, step_seconds=0.002, poison=None, step_tokens=1):
        """A request whose prompt holds the token `poison` ends every connection, as a crash would.

        Each request gets `step_tokens` in a step. While `reading` is clear, no message is read, as if it were frozen.
        """
        self.step_tokens, self.reading = step_tokens, asyncio.Event()
        self.reading.set()
        self.step_seconds, self.poison, self.taken, self.crashes = step_seconds, poison, [], 0

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, limit=2**22)
        self.endpoint = Endpoint(Address(*self._server.sockets[0].getsockname(), bytes(SECRET_BYTES)), LIMITS)
        return self

    async def _serve(self, reader, writer):
        await reader.readexactly(SECRET_BYTES)
        running = {}
        stepping = asyncio.create_task(self._step(running, writer))
        try:
            while await self.reading.wait():
                for message in await streams.receive(reader):
                    if isinstance(message, Cancel):
                        running.pop(message.request_id, None)
                    elif any(span.key not in message.prompt.pieces for span in message.prompt.spans):
                        writer.write(pack([Missing(message.id)]))
                    else:
                        running[message.id] = message
                        self.taken.append(message)
                        writer.write(pack([Taken(message.id)]))
        except (OSError, asyncio.CancelledError):
            stepping.cancel()

    async def _step(self, running, writer):
        while True:
            await asyncio.sleep(self.step_seconds)
            if self.poison and any(self.poison in request.prompt.token_ids for request in running.values()):
                self.crashes += 1
                return writer.close()
            outputs = []
            for request in list(running.values()):
                count = request.sampling.logprobs
                logprobs = None if count is None else Logprobs(-1.0, [(token, -2.0) for token in range(count)])
                for _ in range(self.step_tokens):
                    request.answer.append(len(request.answer) % VOCAB)
                    finish = "length" if len(request.answer) == request.sampling.max_tokens else None
                    outputs.append(Output(request.id, request.answer[-1], logprobs, finish, 0))
                    if finish:
                        del running[request.id]
                        break
            if outputs:
                writer.write(pack(outputs))
