"""Which heads, columns and vocabulary rows each rank holds."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from shardline.models.errors import SetupError
from shardline.models.parallel.group import Group

# Fast and 8-bit matrix products want sizes that are multiples of this.
ALIGNMENT = 64


@dataclass(frozen=True)
class Share:
    """One rank's run of a dimension of `total` entries."""

    total: int
    held: range

    @classmethod
    def whole(cls, total: int) -> "Share":
        return cls(total, range(total))

    def __len__(self) -> int:
        return len(self.held)

    def times(self, factor: int) -> "Share":
        return Share(self.total * factor, range(self.held.start * factor, self.held.stop * factor))


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads. Each of its KV heads serves equally many of its query heads."""

    query: Share
    kv: Share
    dim: int


def deal(count: int, hands: int) -> list[range]:
    """Consecutive runs that differ in length by at most one, the longer first."""
    lengths = (count // hands + (hand < count % hands) for hand in range(hands))
    return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def split_width(width: int, ranks: int) -> list[Share]:
    if ranks > width:
        raise SetupError(f"A tensor-parallel size of {ranks} is more than a layer's width of {width}.")
    unit = ALIGNMENT
    while width // unit < ranks:
        unit //= 2
    starts = [run.start * unit for run in deal(width // unit, ranks)]
    return [Share(width, range(start, stop)) for start, stop in pairwise([*starts, width])]


def split_heads(heads: int, kv_heads: int, dim: int, ranks: int) -> list[Heads]:
    if ranks > heads:
        raise SetupError(f"A tensor-parallel size of {ranks} is more than the model's {heads} attention heads.")
    per_kv = heads // kv_heads
    if ranks <= kv_heads:
        return [Heads(Share(kv_heads, run).times(per_kv), Share(kv_heads, run), dim) for run in deal(kv_heads, ranks)]
    return [
        Heads(
            Share(heads, range(kv * per_kv + run.start, kv * per_kv + run.stop)),
            Share(kv_heads, range(kv, kv + 1)),
            dim,
        )
        for kv, sharers in enumerate(deal(ranks, kv_heads))
        for run in deal(per_kv, len(sharers))
    ]


def own_width(group: Group, width: int) -> Share:
    return split_width(width, group.size)[group.rank]


def own_heads(group: Group, heads: int, kv_heads: int, dim: int) -> Heads:
    return split_heads(heads, kv_heads, dim, group.size)[group.rank]
