"""Several adapters side by side, so that a layer applies them all in two small products.

Every row goes down through all the adapters' A, is zeroed outside its own adapter's columns, and goes up through all
the B. A layer that holds some of the inputs adds its term before the ranks are summed, so no collective is added.
"""

from collections.abc import Callable, Iterator, Mapping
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


class Stack:
    def __init__(self, adapters: Mapping[int, Terms], like: Tensor) -> None:
        """`adapters` is by seat."""
        self.seats = set(adapters)
        self._layers: list[tuple[Linear, Tensor, Tensor, int]] = []
        layouts: dict[tuple[int, ...], int] = {}
        for layer in {layer for terms in adapters.values() for layer in terms}:
            terms = [(seat, term) for seat, each in adapters.items() for term in each.get(layer, ())]
            owners = tuple(seat for seat, term in terms for _ in range(len(term.down)))
            down = torch.cat([term.down for _, term in terms]).to(like.device)
            up = like.new_zeros(len(owners), layer.shapes["weight"][0])
            for rows, (_, term) in zip(up.split([len(term.up) for _, term in terms]), terms, strict=True):
                rows[:, term.start : term.start + term.up.shape[1]] = term.up
            self._layers.append((layer, down, up, layouts.setdefault(owners, len(layouts))))
        self._owners = [torch.tensor(owners, device=like.device) for owners in layouts]

    @contextmanager
    def applied(self, seating: Seating) -> Iterator[None]:
        """Inside the block, the layers add the adapters' terms. Outside it they are as they were loaded."""

        @cache
        def foreign(layout: int, reads_media: bool, rows: int) -> Tensor:
            tokens = seating.tokens if rows == len(seating.tokens) else seating.sequences
            return (seating.media if reads_media else tokens).unsqueeze(1) != self._owners[layout]

        products = [(vars(layer), layer.product) for layer, *_ in self._layers]
        try:
            for layer, down, up, layout in self._layers:
                mask = partial(foreign, layout, layer.reads_media)
                vars(layer)["product"] = partial(_adapted, layer.product, down, up, mask)
            yield
        finally:
            for attributes, product in products:
                attributes["product"] = product


def _adapted(product: Product, down: Tensor, up: Tensor, foreign: Callable[[int], Tensor], x: Tensor) -> Tensor:
    return product(x).addmm_(F.linear(x, down).masked_fill_(foreign(x.shape[0]), 0), up)
