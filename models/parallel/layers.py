"""Linear and embedding layers that hold one rank's slice, and say which slice that is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardline.models.kernels.products import Packer, Product, plain
from shardline.models.parallel.group import Group
from shardline.models.parallel.split import Heads, Share, own_width, split_width


@dataclass(frozen=True)
class Cut:
    """A slice of the checkpoint tensor `name`, whose full shape is `shape`."""

    name: str
    shape: tuple[int, ...]
    held: range | None = None
    dim: int = 0


class Sharded(nn.Module, ABC):
    """A module whose parameters are not simply the checkpoint's tensors of the same name."""

    @abstractmethod
    def cuts(self, path: str, parameter: str) -> list[Cut]:
        """The slices that, joined on the first axis and reshaped, make a parameter of the module at `path`."""


class Linear(Sharded):
    """A layer that every rank holds whole."""

    product: Product
    is_exact: bool
    """Whether the product keeps all the precision of the working type."""
    reads_media = False
    """Whether its rows are those of `Batch.media`, and not tokens."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.shapes = {"weight": (outputs, inputs), "bias": (outputs,)}
        """These outlast the parameters, so that a packed layer still knows its cuts."""

    def cuts(self, path: str, parameter: str) -> list[Cut]:
        return [Cut(f"{path}.{parameter}", self.shapes[parameter])]

    def pack(self, packer: Packer) -> None:
        """Trade the loaded parameters for the form in which this device multiplies fastest."""
        self.product = packer(self.weight.data, None if self.bias is None else self.bias.data)
        self.is_exact = packer is plain
        del self.weight, self.bias

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x)


class ColumnLinear(Linear):
    """Holds some of the outputs. With `gather`, every rank gets them all."""

    def __init__(self, group: Group, inputs: int, outputs: int, bias: bool = False, gather: bool = False) -> None:
        shares = split_width(outputs, group.size)
        super().__init__(inputs, len(shares[group.rank]), bias)
        self.group = group
        self.share = shares[group.rank]
        self.gathered = [len(share) for share in shares] if gather else None

    def cuts(self, path: str, parameter: str) -> list[Cut]:
        shape = (self.share.total, *self.shapes[parameter][1:])
        return [Cut(f"{path}.{parameter}", shape, self.share.held)]

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x)
        return self.group.all_gather(y, self.gathered) if self.gathered else y


class PackedLinear(Linear):
    """Column-parallel layers on one input, run as one product. `parts` names them as siblings of this module."""

    def __init__(self, inputs: int, parts: Sequence[tuple[str, Share]], bias: bool = False) -> None:
        super().__init__(inputs, sum(len(share) for _, share in parts), bias)
        self.parts = parts

    def cuts(self, path: str, parameter: str) -> list[Cut]:
        parent, rest = path.rpartition(".")[0], self.shapes[parameter][1:]
        return [Cut(f"{parent}.{name}.{parameter}", (share.total, *rest), share.held) for name, share in self.parts]


class QKVLinear(PackedLinear):
    """This rank's query, key and value heads, as [..., heads, dim] in that order."""

    def __init__(self, inputs: int, heads: Heads, bias: bool = False) -> None:
        shares: Mapping[str, Share] = {"q_proj": heads.query, "k_proj": heads.kv, "v_proj": heads.kv}
        super().__init__(inputs, [(name, share.times(heads.dim)) for name, share in shares.items()], bias)
        self.head_dim = heads.dim

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x).view(*x.shape[:-1], -1, self.head_dim)


class JoinedQKVLinear(QKVLinear):
    """For a checkpoint that stores all queries, then all keys, then all values, in one tensor."""

    def cuts(self, path: str, parameter: str) -> list[Cut]:
        *starts, total = accumulate((share.total for _, share in self.parts), initial=0)
        shape = (total, *self.shapes[parameter][1:])
        return [
            Cut(f"{path}.{parameter}", shape, range(start + share.held.start, start + share.held.stop))
            for start, (_, share) in zip(starts, self.parts, strict=True)
        ]


class RowLinear(Linear):
    """Holds some of the inputs, and sums the ranks' partial results."""

    def __init__(self, group: Group, share: Share, outputs: int, bias: bool = False) -> None:
        super().__init__(len(share), outputs, bias)
        self.group = group
        self.share = share

    def cuts(self, path: str, parameter: str) -> list[Cut]:
        if parameter == "bias":
            return super().cuts(path, parameter)
        return [Cut(f"{path}.weight", (self.shapes["weight"][0], self.share.total), self.share.held, dim=1)]

    def pack(self, packer: Packer) -> None:
        if self.group.rank > 0:
            self.bias = None  # The sum must hold it once.
        super().pack(packer)

    def forward(self, x: Tensor) -> Tensor:
        return self.group.all_reduce(self.product(x))


class VocabEmbedding(Sharded):
    """Holds some of the vocabulary's rows."""

    def __init__(self, group: Group, vocabulary: int, width: int) -> None:
        super().__init__()
        self.group = group
        self.share = own_width(group, vocabulary)
        self.weight = nn.Parameter(torch.empty(len(self.share), width))

    def cuts(self, path: str, parameter: str) -> list[Cut]:
        return [Cut(f"{path}.weight", (self.share.total, self.weight.shape[1]), self.share.held)]

    def forward(self, token_ids: Tensor) -> Tensor:
        """An id outside the vocabulary, as a media placeholder may be, gives zeros."""
        wanted = token_ids - self.share.held.start
        rows = wanted.clamp(0, len(self.share) - 1)
        return self.group.all_reduce(F.embedding(rows, self.weight).mul_((rows == wanted).unsqueeze(-1)))
