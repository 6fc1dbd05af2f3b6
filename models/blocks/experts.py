"""Mixtures of experts. Every rank holds a slice of every expert's width, so no token is ever sent to an expert."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardline.models import kernels
from shardline.models.blocks.mlp import GatedMLP, known
from shardline.models.kernels.panels import Format, Panels, to_panels
from shardline.models.parallel.group import Group
from shardline.models.parallel.layers import Cut, Sharded
from shardline.models.parallel.split import own_width


class Routing(NamedTuple):
    """Each token's experts and their weights, both as [tokens, k]."""

    chosen: Tensor
    weights: Tensor

    def without(self, tokens: Tensor) -> "Routing":
        """Skip the tokens that a [tokens, 1] mask marks."""
        return Routing(self.chosen.masked_fill(tokens, -1), self.weights)


def route(logits: Tensor, k: int, bias: Tensor | float = 0, least_sum: float = 0) -> Routing:
    """The k likeliest experts, with weights that sum to one. `bias` sways the choice but not the weights."""
    odds = logits.softmax(-1, dtype=torch.float32)
    chosen = (odds + bias).topk(k, sorted=False).indices
    weights = odds.gather(1, chosen)
    return Routing(chosen, weights / weights.sum(1, keepdim=True).clamp(min=least_sum))


class Experts(Sharded):
    """Gated MLPs of one size, stacked. The checkpoint has each under its number, in a sibling named `experts`."""

    panels: tuple[Panels, Panels] | None = None

    def __init__(self, group: Group, numbers: range, width: int, inner: int, activation: str) -> None:
        super().__init__()
        self.numbers = numbers
        self.share = own_width(group, inner)
        self.activation = known(activation)
        self.gate_up = nn.Parameter(torch.empty(len(numbers), 2 * len(self.share), width))
        self.down = nn.Parameter(torch.empty(len(numbers), width, len(self.share)))

    def cuts(self, path: str, parameter: str) -> list[Cut]:
        experts = [f"{path.rpartition('.')[0]}.experts.{number}" for number in self.numbers]
        width, inner, held = self.down.shape[1], self.share.total, self.share.held
        if parameter == "down":
            return [Cut(f"{expert}.down_proj.weight", (width, inner), held, dim=1) for expert in experts]
        halves = ("gate_proj", "up_proj")
        return [Cut(f"{expert}.{half}.weight", (inner, width), held) for expert in experts for half in halves]

    def pack(self, format: Format | None) -> None:
        """Called once the parameters are loaded. With a format, trade them for panels."""
        if format is not None:
            self.panels = _stacked(self.gate_up, format), _stacked(self.down, format)
            del self.gate_up, self.down

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        """This rank's term of the result."""
        if not self.panels:
            return kernels.experts(x, self.gate_up, self.down, routing.chosen, routing.weights, self.activation)
        experts, order = routing.chosen.flatten().sort(stable=True)
        starts = torch.searchsorted(experts, torch.arange(len(self.numbers) + 1))
        tokens, (gate_up, down) = order // routing.chosen.shape[1], self.panels
        inner = kernels.gated(kernels.panel_product(x[tokens], gate_up, starts), self.activation)
        terms = kernels.panel_product(inner, down, starts).mul_(routing.weights.flatten()[order, None])
        return torch.zeros_like(x).index_add_(0, tokens, terms)


def _stacked(matrices: Tensor, format: Format) -> Panels:
    each = [to_panels(matrix, None, format) for matrix in matrices]
    return each[0]._replace(data=torch.stack([panels.data for panels in each]))


class StackedExperts(Experts):
    """For a checkpoint with all the experts in two tensors, each as [experts, inputs, outputs]."""

    def cuts(self, path: str, parameter: str) -> list[Cut]:
        (count, width, _), inner, held = self.down.shape, self.share.total, self.share.held
        if parameter == "down":
            return [Cut(f"{path}.down_proj", (count, inner, width), held, dim=1)]
        halves = held, range(inner + held.start, inner + held.stop)
        return [Cut(f"{path}.gate_up_proj", (count, width, 2 * inner), half, dim=2) for half in halves]

    def pack(self, format: Format | None) -> None:
        """The parameters were filled in the checkpoint's order, which is not the kernel's."""
        count, width, held = self.down.shape
        self.gate_up.data = self.gate_up.view(2, count, width, held).permute(1, 0, 3, 2).contiguous().flatten(1, 2)
        self.down.data = self.down.view(count, held, width).mT.contiguous()
        super().pack(format)


class Mixture(nn.Module):
    """Routed and shared experts, summed over the ranks at once. A family adds its router and its `Experts`."""

    def __init__(self, group: Group, shared_experts: GatedMLP | None = None) -> None:
        super().__init__()
        self.group = group
        self.shared_experts = shared_experts

    def mix(self, x: Tensor, routed: Iterable[tuple[Experts, Routing]]) -> Tensor:
        total, *rest = (experts(x, routing) for experts, routing in routed)
        if self.shared_experts is not None:
            rest.append(self.shared_experts.partial(x))
        for term in rest:
            total += term
        return self.group.all_reduce(total)
