"""Applies several adapters in one step, each row through its own.

A layer that holds some of the inputs adds its terms before the ranks are summed, so no collective is added.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline.models.adapters.reading import adaptable
from shardline.models.contract.model import Model
from shardline.models.contract.prompt import Factors
from shardline.models.kernels.products import Product
from shardline.models.parallel.layers import Linear
from shardline.models.transfer import upload


class Term(NamedTuple):
    """What one adapter adds to one part of a product, on this rank."""

    down: Tensor
    """[rank, inputs]"""
    up: Tensor
    """[rank, the part's outputs]"""
    start: int
    """The part's first output."""


Terms = dict[Linear, list[Term]]


class Seating(NamedTuple):
    """For each row of a step's products, the seat of its request's adapter, or -1."""

    tokens: Tensor
    sequences: Tensor
    """For a model that drops all but each sequence's last token part of the way through."""
    media: Tensor

    def of(self, reads_media: bool, rows: int) -> Tensor:
        seats = self.media if reads_media else self.tokens if rows == len(self.tokens) else self.sequences
        assert len(seats) == rows
        return seats


def own_terms(model: Model, factors: Factors, dtype: torch.dtype) -> Terms:
    """This rank's slices of an adapter, on the host."""
    terms: Terms = {}
    for layer, cuts in adaptable(model):
        start = 0
        for cut in cuts:
            held = [slice(0, size) for size in cut.shape]
            if cut.held is not None:
                held[cut.dim] = slice(cut.held.start, cut.held.stop)
            outputs, inputs = held
            if cut.name in factors:
                down, up = factors[cut.name]
                slices = (torch.tensor(each, dtype=dtype).contiguous() for each in (down[:, inputs], up[outputs].T))
                terms.setdefault(layer, []).append(Term(next(slices), next(slices), start))
            start += outputs.stop - outputs.start
    return terms


class Stack(ABC):
    """Some adapters, in the form in which a device applies them fastest."""

    def __init__(self, adapters: Mapping[int, Terms]) -> None:
        """`adapters` is by seat."""
        self.seats = set(adapters)
        self.terms = {
            layer: [(seat, term) for seat, each in adapters.items() for term in each.get(layer, ())]
            for layer in {layer for terms in adapters.values() for layer in terms}
        }

    @abstractmethod
    def adapted(self, seating: Seating) -> list[Product]:
        """For one step, the product of each layer in `terms` with the terms added."""

    @contextmanager
    def applied(self, seating: Seating) -> Iterator[None]:
        """Inside the block, the layers add the adapters' terms. Outside it they are as they were loaded."""

        def install(products: list[Product]) -> None:
            for layer, product in zip(self.terms, products, strict=True):
                vars(layer)["product"] = product  # nn.Module's own setattr is slow.

        loaded = [layer.product for layer in self.terms]
        install(self.adapted(seating))
        try:
            yield
        finally:
            install(loaded)


class MaskedStack(Stack):
    """Every row goes down through all the adapters' A, is zeroed outside its own adapter's columns, and goes up
    through all the B. That wastes arithmetic, but takes three calls for any number of adapters."""

    def __init__(self, adapters: Mapping[int, Terms], like: Tensor) -> None:
        super().__init__(adapters)
        self._layers: list[tuple[Linear, Tensor, Tensor, int]] = []
        layouts: dict[tuple[int, ...], int] = {}
        for layer, terms in self.terms.items():
            owners = tuple(seat for seat, term in terms for _ in range(len(term.down)))
            down = torch.cat([term.down for _, term in terms])
            up = down.new_zeros(len(owners), layer.shapes["weight"][0])
            for rows, (_, term) in zip(up.split([len(term.up) for _, term in terms]), terms, strict=True):
                rows[:, term.start : term.start + term.up.shape[1]] = term.up
            layout = layouts.setdefault(owners, len(layouts))
            self._layers.append((layer, upload(down, like.device), upload(up, like.device), layout))
        self._owners = [upload(torch.tensor(owners), like.device) for owners in layouts]

    def adapted(self, seating: Seating) -> list[Product]:
        @cache
        def foreign(layout: int, reads_media: bool, rows: int) -> Tensor:
            return seating.of(reads_media, rows).unsqueeze(1) != self._owners[layout]

        def multiply(product: Product, down: Tensor, up: Tensor, layout: int, reads_media: bool, x: Tensor) -> Tensor:
            low = F.linear(x, down).masked_fill_(foreign(layout, reads_media, x.shape[0]), 0)
            return product(x).addmm_(low, up)

        return [
            partial(multiply, layer.product, down, up, layout, layer.reads_media)
            for layer, down, up, layout in self._layers
        ]


def stacked_size(model: Model, factors: Factors) -> int:
    """How many values an adapter adds to this rank's `MaskedStack`."""
    return sum(
        len(factors[cut.name][0]) * sum(layer.shapes["weight"])
        for layer, cuts in adaptable(model)
        for cut in cuts
        if cut.name in factors
    )
