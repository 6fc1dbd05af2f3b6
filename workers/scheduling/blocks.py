"""KV blocks: who holds them, and which prefixes the free ones still contain."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Block 0 is never handed out: tables are padded with it, and padding tokens write to it."""

    def __init__(self, count: int) -> None:
        self.capacity = count - 1
        self._holders = [0] * count
        self._blank = list(range(count - 1, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Free but worth keeping, the least recently used first.
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        found = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            found.append(self._by_digest[digest])
        return found

    def take(self, count: int, shared: Iterable[int] = ()) -> list[int] | None:
        """`shared`, followed by `count` new blocks; or None, and no change, if there are too few."""
        blocks = list(shared)
        if count + sum(block in self._idle for block in blocks) > self.free:
            return None
        for block in blocks:
            self._idle.pop(block, None)
        blocks += [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def count_unshared(self, blocks: list[int]) -> int:
        """How many of these held blocks would come free if they were released."""
        return sum(self._holders[block] == 1 for block in blocks)

    def publish(self, block: int, digest: bytes) -> None:
        """Let later requests find a full block."""
        if digest not in self._by_digest:
            self._by_digest[digest] = block
            self._digests[block] = digest

    def release(self, blocks: list[int]) -> None:
        # Last first, since a block is of no use once the one before it is evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._digests:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digests.pop(block)]
        return block
