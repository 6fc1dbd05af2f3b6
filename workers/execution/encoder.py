"""Runs the towers, and keeps their results until the scheduler says otherwise."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from shardline.models.contract.model import Model
from shardline.models.contract.prompt import Piece
from shardline.models.parallel.group import Group
from shardline.workers.execution.rows import MediaRows


class Encoder:
    def __init__(self, model: Model, like: Tensor) -> None:
        self._model = model
        self._nothing = like.new_empty(0, model.media_width)
        # Ranks that each hold a whole tower divide the pieces; ranks that share one all take every piece.
        self._dealers = model.placement.group if model.placement.tower_group.size == 1 else Group()
        self._encoded: dict[bytes, Tensor] = {}

    def encode(self, pieces: Mapping[bytes, Piece]) -> None:
        hands = _deal(pieces, self._dealers.size)
        mine = groupby((pieces[key] for key in hands[self._dealers.rank]), lambda piece: piece.modality)
        rows = torch.cat([self._nothing, *(self._model.encode(list(alike)) for _, alike in mine)])
        rows = self._dealers.all_gather(rows, [sum(pieces[key].rows for key in hand) for hand in hands], dim=0)
        keys = [key for hand in hands for key in hand]
        for key, embeddings in zip(keys, rows.split([pieces[key].rows for key in keys]), strict=True):
            self._encoded[key] = embeddings.clone()  # A view would keep the whole batch alive.

    def gather(self, wanted: Sequence[MediaRows]) -> Tensor:
        return torch.cat([self._encoded[key][rows] for key, rows in wanted])

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            del self._encoded[key]


def _deal(pieces: Mapping[bytes, Piece], ranks: int) -> list[list[bytes]]:
    """The costliest first, each to the rank with the least work."""
    hands: list[list[bytes]] = [[] for _ in range(ranks)]
    work = [0] * ranks
    for key, piece in sorted(pieces.items(), key=lambda item: (item[1].modality, -item[1].cost)):
        rank = work.index(min(work))
        hands[rank].append(key)
        work[rank] += piece.cost
    return hands
