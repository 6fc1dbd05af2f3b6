"""Feed-forward blocks: column-parallel in, row-parallel out."""

from torch import Tensor, nn

from shardline.models import kernels
from shardline.models.errors import SetupError
from shardline.models.kernels.plain.elementwise import ACTIVATIONS
from shardline.models.parallel.group import Group
from shardline.models.parallel.layers import ColumnLinear, PackedLinear, RowLinear
from shardline.models.parallel.split import own_width


class GatedMLP(nn.Module):
    def __init__(self, group: Group, width: int, inner: int, activation: str, bias: bool = False) -> None:
        super().__init__()
        share = own_width(group, inner)
        self.gate_up_proj = PackedLinear(width, [("gate_proj", share), ("up_proj", share)], bias)
        self.down_proj = RowLinear(group, share, width, bias)
        self.activation = known(activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj.group.all_reduce(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """This rank's term of the result, for a caller that has more to sum over the ranks."""
        return self.down_proj.product(kernels.gated(self.gate_up_proj(x), self.activation))


class MLP(nn.Module):
    def __init__(
        self, group: Group, width: int, inner: int, activation: str, outputs: int | None = None, bias: bool = True
    ) -> None:
        super().__init__()
        self.fc1 = ColumnLinear(group, width, inner, bias)
        self.fc2 = RowLinear(group, self.fc1.share, outputs or width, bias)
        self.activation = known(activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(kernels.activate(self.fc1(x), self.activation))


def known(activation: str) -> str:
    if activation not in ACTIVATIONS:
        raise SetupError(f"The activation {activation!r} is not supported; {', '.join(ACTIVATIONS)} are.")
    return activation
