"""Which pieces the ranks hold encoded, and which they encode next."""

from collections import OrderedDict

from shardline.models.contract.prompt import Piece


class MediaLedger:
    def __init__(self, step_patches: int, most_rows: int) -> None:
        self._step_patches = step_patches
        self._most_rows = most_rows
        self._held: OrderedDict[bytes, int] = OrderedDict()  # Rows by key, the least recently used first.
        self._rows = 0
        self._encode: dict[bytes, Piece] = {}
        self._spent = 0

    def provide(self, key: bytes, piece: Piece, force: bool = False) -> bool:
        """Whether this step can use the piece, by encoding it if the budget allows."""
        if key in self._held:
            self._held.move_to_end(key)
            return True
        if self._encode and self._spent + piece.cost > self._step_patches and not force:
            return False
        self._encode[key] = piece
        self._spent += piece.cost
        self._held[key] = piece.rows
        self._rows += piece.rows
        return True

    def close_step(self) -> tuple[dict[bytes, Piece], list[bytes]]:
        """What to encode before this step, and what to forget after it."""
        encode, self._encode, self._spent = self._encode, {}, 0
        forget = []
        while self._rows > self._most_rows:
            key, rows = self._held.popitem(last=False)
            self._rows -= rows
            forget.append(key)
        return encode, forget
