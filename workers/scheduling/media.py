"""Which pieces the ranks hold encoded, and which they encode next."""

from collections import OrderedDict

from shardline.models.contract.prompt import Piece, Prompt


class MediaLedger:
    def __init__(self, step_patches: int, most_rows: int) -> None:
        self._step_patches = step_patches
        self._most_rows = most_rows
        self._held: OrderedDict[bytes, int] = OrderedDict()  # Rows by key, the least recently used first.
        self._rows = 0
        self._encode: dict[bytes, Piece] = {}
        self._spent = 0
        self.is_spent = False
        """Whether this step's budget has turned a piece down."""

    def holds(self, key: bytes) -> bool:
        return key in self._held

    def provide(self, key: bytes, piece: Piece) -> bool:
        """Whether this step can use the piece, by encoding it if the budget allows."""
        if key not in self._held and not self._spend(piece.cost):
            return False
        self._hold(key, piece)
        return True

    def provide_memory(self, prompt: Prompt) -> bool:
        """Whether this step can write a prompt's whole cross-attention memory. Pieces that are already encoded count
        too, since the step's token budget does not bound how many of their rows it copies."""
        if not self._spend(sum(span.cost for span in prompt.spans)):
            return False
        for key, piece in prompt.pieces.items():
            self._hold(key, piece)
        return True

    def close_step(self) -> tuple[dict[bytes, Piece], list[bytes]]:
        """What to encode before this step, and what to forget after it."""
        encode, self._encode, self._spent = self._encode, {}, 0
        self.is_spent = False
        forget = []
        while self._rows > self._most_rows:
            key, rows = self._held.popitem(last=False)
            self._rows -= rows
            forget.append(key)
        return encode, forget

    def _spend(self, cost: int) -> bool:
        """A step's first cost is met, however large."""
        if self._spent and self._spent + cost > self._step_patches:
            self.is_spent = True
            return False
        self._spent += cost
        return True

    def _hold(self, key: bytes, piece: Piece) -> None:
        if key not in self._held:
            self._encode[key] = piece
            self._held[key] = piece.rows
            self._rows += piece.rows
        self._held.move_to_end(key)
