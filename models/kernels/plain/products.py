"""The product with weights in panels."""

import torch
from torch import Tensor

from shardline.models.kernels.panels import Panels, to_int8


def panel_product(x: Tensor, panels: Panels) -> Tensor:
    weights = panels.weights.transpose(0, 1).flatten(1).float()
    return (x @ weights * panels.scales + panels.bias)[..., : panels.outputs].contiguous()


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix in unsigned bytes where 128 stands for 0, and the scales, as [rows, 1], that restore it."""
    narrow, scales = to_int8(rows)
    return narrow.view(torch.uint8) ^ 128, scales
