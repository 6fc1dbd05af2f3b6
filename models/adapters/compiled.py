"""Adapters on a CPU, where wasted arithmetic and PyTorch's calls both show. Importing this compiles the kernel."""

from collections.abc import Mapping
from functools import cache, partial

import torch
from torch import Tensor

from shardline.models.adapters.stack import Seating, Stack, Terms
from shardline.models.kernels.cpu.adapters import add_terms
from shardline.models.kernels.cpu.jit import are_dense
from shardline.models.kernels.products import Product

GROUP = 4
"""Rows that the kernel takes through an adapter together."""


class CompiledStack(Stack):
    """Copies no weights: the kernel gets a table of where each layer's terms are."""

    def __init__(self, adapters: Mapping[int, Terms]) -> None:
        super().__init__(adapters)
        self._tables = [
            torch.tensor(
                [
                    [seat, len(up), down.data_ptr(), up.data_ptr(), start, up.shape[1]]
                    for seat, (down, up, start) in terms
                ]
            )
            for terms in self.terms.values()
        ]
        self._room = GROUP * max((int(table[:, 1].max()) for table in self._tables), default=0)
        self._arguments = [
            (table.data_ptr(), len(table), *reversed(layer.shapes["weight"]))
            for layer, table in zip(self.terms, self._tables, strict=True)
        ]

    def adapted(self, seating: Seating) -> list[Product]:
        @cache
        def grouped(reads_media: bool, rows: int) -> tuple[tuple[int, ...], object]:
            """The kernel's arguments, and the tensors that they point into."""
            groups = torch.tensor(_groups(seating.of(reads_media, rows).tolist()), dtype=torch.int64)
            scratch = torch.empty(len(groups), self._room, dtype=torch.float32)
            return (groups.data_ptr(), len(groups), scratch.data_ptr(), self._room), (groups, scratch)

        def multiply(product: Product, arguments: tuple[int, ...], reads_media: bool, x: Tensor) -> Tensor:
            x, y = x.contiguous(), product(x)
            rows, _ = x.shape
            assert are_dense(x, y)
            add_terms(rows > 1, x.data_ptr(), y.data_ptr(), *arguments, *grouped(reads_media, rows)[0])
            return y

        pairs = zip(self.terms, self._arguments, strict=True)
        return [partial(multiply, layer.product, arguments, layer.reads_media) for layer, arguments in pairs]


def _groups(seats: list[int]) -> list[list[int]]:
    """A seat and some of its rows, repeated if need be to fill the group."""
    groups = []
    for seat in sorted(set(seats) - {-1}):
        rows = [row for row, each in enumerate(seats) if each == seat]
        groups += [[seat, *(rows[start : start + GROUP] * GROUP)[:GROUP]] for start in range(0, len(rows), GROUP)]
    return groups
