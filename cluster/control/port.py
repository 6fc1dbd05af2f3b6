"""Rank 0's side of the links to gateways. It drives the engine, with at most one message to each gateway a step."""

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from cachetools import LRUCache

from shardline.cluster.control.messages import Cancel, Load, Missing, Refused, Taken
from shardline.cluster.fairness import Claim, FairQueue
from shardline.models.contract.prompt import Piece
from shardline.models.errors import InputError
from shardline.workers.collectives.wire import Channel, Listener
from shardline.workers.engine import Engine
from shardline.workers.requests import Request
from shardline.workers.scheduling.seats import Room, Seats

log = logging.getLogger(__name__)

ACCEPT_RETRY_SECONDS = 0.1


class Peer:
    """A gateway. Its own threads read and write, so that a slow one never holds up the engine."""

    def __init__(
        self, channel: Channel, inbox: "queue.SimpleQueue[tuple[Peer, list[Any] | None]]", pause: float
    ) -> None:
        self.engine_ids: dict[int, int] = {}
        self._outbox: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._urgent = threading.Event()
        self._channel, self._inbox, self._pause = channel, inbox, pause
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    def send(self, replies: list[Any], is_urgent: bool) -> None:
        self._outbox.put(replies)
        if is_urgent:
            self._urgent.set()

    def _read(self) -> None:
        try:
            while True:
                self._inbox.put((self, self._channel.receive()))
        except Exception as error:
            if not isinstance(error, OSError):
                log.exception("A gateway's message could not be read, so its connection is closed.")
            self._inbox.put((self, None))
            self._outbox.put(None)
            self._channel.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # The reader reports it.
            while (replies := self._outbox.get()) is not None:
                self._urgent.clear()
                while not self._outbox.empty():
                    if (more := self._outbox.get()) is None:
                        return
                    replies += more
                self._channel.send(replies)
                # A message to a client costs the same whatever it holds, and more than a small model's token does.
                self._urgent.wait(self._pause)


class Port:
    def __init__(self, engine: Engine, host: str) -> None:
        self._engine = engine
        self._listener = Listener(host)
        self.address = self._listener.address
        self._inbox: queue.SimpleQueue[tuple[Peer, list[Any] | None]] = queue.SimpleQueue()
        self._owners: dict[int, tuple[Peer, int]] = {}
        self._unanswered: set[int] = set()
        self._engine_ids = itertools.count()
        self._replies: defaultdict[Peer, list[Any]] = defaultdict(list)
        self._pieces: LRUCache[bytes, Piece] = LRUCache(
            engine.shard.settings.media_cache_bytes, lambda piece: piece.size
        )
        settings, limits = engine.shard.settings, engine.shard.limits
        self._seats = Seats(str(engine.shard.folder), room=Room(limits.adapter_values, settings.tp, settings.pp))
        self._unseated: dict[int, Request] = {}
        self._seat_queue: FairQueue[int] = FairQueue()
        self._seated: dict[int, bytes] = {}  # The tenant of each request that uses an adapter.
        self._step_seconds = 0.0
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def load(self) -> Load:
        scheduler = self._engine.scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._unseated),
            used_blocks=scheduler.pool.capacity - scheduler.pool.free,
            preemptions=scheduler.preemptions,
            steps=scheduler.steps,
            step_seconds=self._step_seconds,
        )

    def steps(self) -> Iterator[None]:
        """Serve for ever, yielding before each step."""
        while True:
            while not self._engine.is_busy or not self._inbox.empty():
                self._receive(*self._inbox.get())
                self._seat_waiting()
                self._flush(is_urgent=True)
            yield
            began = time.perf_counter()
            outputs = self._engine.step()
            self._step_seconds += time.perf_counter() - began
            is_urgent = any(output.finish or output.request_id in self._unanswered for output in outputs)
            for output in outputs:
                self._unanswered.discard(output.request_id)
                peer, request_id = self._owners[output.request_id]
                self._replies[peer].append(output._replace(request_id=request_id))
                if output.finish:
                    self._forget(output.request_id)
            self._seat_waiting()
            self._flush(is_urgent)

    def _accept(self) -> None:
        while True:
            channel = None
            try:
                channel = self._listener.accept()
                Peer(channel, self._inbox, self._engine.shard.settings.stream_seconds)
            except Exception:  # Such as a moment without a file descriptor or a thread to spare.
                log.exception("A gateway's connection could not be accepted.")
                if channel:
                    channel.close()
                time.sleep(ACCEPT_RETRY_SECONDS)

    def _receive(self, peer: Peer, messages: list[Any] | None) -> None:
        for message in map(Cancel, list(peer.engine_ids)) if messages is None else messages:
            if isinstance(message, Request):
                self._add(peer, message)
            elif (engine_id := peer.engine_ids.get(message.request_id)) is not None:
                self._forget(engine_id)
                self._engine.scheduler.cancel(engine_id)

    def _add(self, peer: Peer, request: Request) -> None:
        request_id, pieces = request.id, request.prompt.pieces
        try:
            pieces |= {span.key: self._pieces[span.key] for span in request.prompt.spans if span.key not in pieces}
        except KeyError:
            self._replies[peer].append(Missing(request_id))
            return
        self._pieces.update({key: piece for key, piece in pieces.items() if piece.size <= self._pieces.maxsize})
        request.id = next(self._engine_ids)
        peer.engine_ids[request_id] = request.id
        self._owners[request.id] = peer, request_id
        self._unanswered.add(request.id)
        if request.prompt.adapter:
            self._unseated[request.id] = request
            self._seat_queue.push(Claim(request.tenant, request.priority), request.id)
        else:
            self._schedule(request)

    def _seat_waiting(self) -> None:
        """Schedule the requests that wait for an adapter's seat, first those of the tenant with the fewest seated.

        None passes one that must wait, so that busy adapters cannot keep another out for ever.
        """
        if not self._seat_queue:
            return
        seated = Counter(self._seated.values())
        while self._seat_queue:
            tenant, engine_id = self._seat_queue.peek(seated)
            if not self._schedule(self._unseated[engine_id]):
                return
            if self._unseated.pop(engine_id, None):  # A refused request is gone already.
                self._seat_queue.pop(tenant)
                self._seated[engine_id] = tenant
                seated[tenant] += 1

    def _schedule(self, request: Request) -> bool:
        """False if the request must wait for a seat."""
        peer, request_id = self._owners[request.id]
        try:
            if not self._seats.take(request):
                return False
            self._engine.scheduler.add(request)
        except InputError as error:
            self._forget(request.id)
            self._replies[peer].append(Refused(request_id, str(error)))
        else:
            self._replies[peer].append(Taken(request_id))
        return True

    def _forget(self, engine_id: int) -> None:
        peer, request_id = self._owners.pop(engine_id)
        del peer.engine_ids[request_id]
        self._unanswered.discard(engine_id)
        if request := self._unseated.pop(engine_id, None):
            self._seat_queue.discard(Claim(request.tenant, request.priority), engine_id)
        self._seated.pop(engine_id, None)
        self._seats.leave(engine_id)

    def _flush(self, is_urgent: bool) -> None:
        while self._replies:
            peer, replies = self._replies.popitem()
            peer.send(replies, is_urgent)
