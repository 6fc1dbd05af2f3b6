"""Which adapters a replica holds. Rank 0 alone reads their files, so its ranks cannot differ on whether one loads."""

from functools import cached_property

from shardline.models.adapters.reading import AdapterReader
from shardline.models.contract.prompt import Seat
from shardline.models.errors import InputError, SetupError
from shardline.models.loading.hub import locate
from shardline.workers.requests import Request

SEATS = 8


class Seats:
    def __init__(self, model: str, count: int = SEATS) -> None:
        self._model, self._count = model, count
        self._by_digest: dict[str, Seat] = {}  # The least recently asked for comes first.
        self._users: dict[int, str] = {}

    def take(self, request: Request) -> bool:
        """Give the prompt its adapter's seat, before the scheduler gets it. False if it must wait for one."""
        if not (adapter := request.prompt.adapter):
            return True
        if not (seat := self._by_digest.pop(adapter.digest, None)):
            in_use, is_full = set(self._users.values()), len(self._by_digest) == self._count
            if len(in_use) == self._count:
                return False
            try:
                seat = Seat(len(self._by_digest), self._reader.read(adapter))
            except SetupError as error:
                raise InputError(str(error)) from None
            if is_full:
                seat.index = self._by_digest.pop(next(each for each in self._by_digest if each not in in_use)).index
        self._by_digest[adapter.digest] = request.prompt.seat = seat
        self._users[request.id] = adapter.digest
        return True

    def leave(self, request_id: int) -> None:
        self._users.pop(request_id, None)

    @cached_property
    def _reader(self) -> AdapterReader:
        return AdapterReader(locate(self._model, weights=False))
