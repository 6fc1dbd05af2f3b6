"""HyperCLOVAX's C-Abstractor: RegNet blocks on either side of a pooling that sets how many embeddings a tile becomes.

Maps are [tiles, height, width, channels], so that norms need no transposing and 1x1 convolutions are matrix products.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardline.models.blocks.convolution import StridedConvolution
from shardline.models.blocks.mlp import MLP
from shardline.models.parallel.group import Group

STAGE_DEPTH = 3
POINT = 1, 1


class Depthwise(nn.Conv2d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1, groups=width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Normed(nn.Module):
    def __init__(self, conv: nn.Module, width: int) -> None:
        super().__init__()
        self.conv = conv
        self.bn = nn.LayerNorm(width)  # A batch norm only in name.

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner = round(width / 4)
        self.fc1 = StridedConvolution(width, inner, POINT, bias=True)
        self.fc2 = StridedConvolution(inner, width, POINT, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc2(F.silu(self.fc1(x.mean((1, 2), keepdim=True)))).sigmoid()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = Normed(StridedConvolution(width, width, POINT), width)
        self.conv2 = Normed(Depthwise(width), width)
        self.se = SqueezeExcite(width)
        self.conv3 = Normed(StridedConvolution(width, width, POINT), width)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.conv3(self.se(F.silu(self.conv2(F.silu(self.conv1(x)))))).add_(x))


class Stage(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__()
        for index in range(STAGE_DEPTH):
            self.add_module(f"b{index + 1}", Block(width))


class Abstractor(nn.Module):
    """Every rank holds the convolutions whole."""

    def __init__(self, group: Group, config: Any, patches: int) -> None:
        super().__init__()
        width, outputs = config.vision_config.hidden_size, config.text_config.hidden_size
        self.prenorm = nn.LayerNorm(width, 1e-6) if config.proj_prenorm else nn.Identity()
        self.pos_emb = nn.Parameter(torch.empty(1, patches, width)) if config.proj_pos_emb else None
        self.before = Stage(width)
        self.after = Stage(width)
        self.readout = MLP(group, width, outputs, "silu", outputs)

    def forward(self, states: Tensor, side: int) -> Tensor:
        """From [tiles, patches, width] to [tiles, side * side, the decoder's width]."""
        x = self.prenorm(states)
        if self.pos_emb is not None:
            x = x + self.pos_emb
        x = self.before(x.unflatten(1, (int(x.shape[1] ** 0.5), -1)))
        x = F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), side).permute(0, 2, 3, 1)
        return self.readout(self.after(x).flatten(1, 2))
