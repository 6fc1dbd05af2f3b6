"""Matrix products, with the weight in whichever form a device multiplies fastest."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline.models import kernels
from shardline.models.kernels.panels import Format, to_panels

Product = Callable[[Tensor], Tensor]
Packer = Callable[[Tensor, Tensor | None], Product]
"""Takes a weight and a bias."""


def plain(weight: Tensor, bias: Tensor | None) -> Product:
    return lambda x: F.linear(x, weight, bias)


def in_panels(format: Format) -> Packer:
    """For a CPU's compiled kernels."""
    return lambda weight, bias: partial(kernels.panel_product, panels=to_panels(weight, bias, format))


def bfloat16_products(weight: Tensor, bias: Tensor | None) -> Product:
    """Bfloat16 arithmetic (oneDNN) between float32 inputs and outputs, for processors with matrix units (AMX)."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), 1024)
    bias = None if bias is None else bias.bfloat16()
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x.bfloat16(), packed, bias, "none", [], "").float()


FP8_MAX = 448.0


def to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in 8 bits, and the float32 scales, as [rows, 1], that restore them."""
    scales = rows.abs().amax(-1, keepdim=True).float().clamp_(min=1e-12) / FP8_MAX
    return (rows / scales).to(torch.float8_e4m3fn), scales
