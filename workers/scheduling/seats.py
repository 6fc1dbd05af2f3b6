"""Which adapters a replica holds. Rank 0 alone reads their files, so its ranks cannot differ on whether one loads."""

import math
from functools import cached_property
from typing import NamedTuple

from shardline.models.adapters.reading import AdapterReader
from shardline.models.adapters.stack import stacked_size
from shardline.models.contract.model import Model
from shardline.models.contract.prompt import Adapter, Factors, Seat
from shardline.models.errors import InputError, SetupError
from shardline.models.loading.hub import locate
from shardline.models.loading.shapes import outline
from shardline.workers.requests import Request

SEATS = 8


class Room(NamedTuple):
    """How many values of adapters each rank's GPU can hold, in a replica of this shape."""

    values: float = math.inf
    tp: int = 1
    pp: int = 1


UNLIMITED = Room()


class Seats:
    def __init__(self, model: str, count: int = SEATS, room: Room = UNLIMITED) -> None:
        self._model, self._count, self._room = model, count, room
        self._by_digest: dict[str, Seat] = {}  # The least recently asked for comes first.
        self._sizes: dict[str, int] = {}  # Kept for the unseated too, so that waiting for room reads no file again.
        self._users: dict[int, str] = {}

    def take(self, request: Request) -> bool:
        """Give the prompt its adapter's seat, before the scheduler gets it. False if it must wait for one."""
        if not (adapter := request.prompt.adapter):
            return True
        if not (seat := self._by_digest.pop(adapter.digest, None) or self._new_seat(adapter)):
            return False
        self._by_digest[adapter.digest] = request.prompt.seat = seat
        self._users[request.id] = adapter.digest
        return True

    def leave(self, request_id: int) -> None:
        self._users.pop(request_id, None)

    def _new_seat(self, adapter: Adapter) -> Seat | None:
        in_use = set(self._users.values())
        if not self._fit({*in_use, adapter.digest}):
            return None
        factors = self._read(adapter)
        if not self._fit({*in_use, adapter.digest}):  # Its size may have been unknown.
            return None
        while not self._fit({*self._by_digest, adapter.digest}):
            del self._by_digest[next(each for each in self._by_digest if each not in in_use)]
        return Seat(min(set(range(self._count)) - {seat.index for seat in self._by_digest.values()}), factors)

    def _fit(self, digests: set[str]) -> bool:
        return len(digests) <= self._count and sum(self._sizes.get(each, 0) for each in digests) <= self._room.values

    def _read(self, adapter: Adapter) -> Factors:
        try:
            factors = self._reader.read(adapter)
        except SetupError as error:
            raise InputError(str(error)) from None
        if (size := max((stacked_size(stage, factors) for stage in self._stages), default=0)) > self._room.values:
            raise InputError(
                f"The adapter in {adapter.folder} is too large: only {self._room.values / size:.0%} of it fits in the "
                "GPU memory beside the KV cache; lower gpu_memory_share."
            )
        self._sizes[adapter.digest] = size
        return factors

    @cached_property
    def _reader(self) -> AdapterReader:
        return AdapterReader(locate(self._model, weights=False))

    @cached_property
    def _stages(self) -> list[Model]:
        """The first rank of each, if sizes matter."""
        values, tp, pp = self._room
        return [] if values == math.inf else outline(locate(self._model, weights=False), tp, pp)
