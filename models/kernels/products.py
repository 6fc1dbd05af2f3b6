"""Matrix products, with the weight in whichever form a device multiplies fastest."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline.models import kernels
from shardline.models.kernels.panels import to_int8, to_panels

Product = Callable[[Tensor], Tensor]
Packer = Callable[[Tensor, Tensor | None], Product]
"""Takes a weight and a bias."""


def plain(weight: Tensor, bias: Tensor | None) -> Product:
    return lambda x: F.linear(x, weight, bias)


def half_weights(weight: Tensor, bias: Tensor | None) -> Product:
    """Float32 arithmetic on 16-bit weights, which halves what a CPU's decode step reads from memory."""
    return partial(kernels.panel_product, panels=to_panels(weight, bias, torch.float16))


def int8_weights(weight: Tensor, bias: Tensor | None) -> Product:
    """Float32 arithmetic on 8-bit weights."""
    return partial(kernels.panel_product, panels=to_panels(weight, bias, torch.int8))


def int8_products(weight: Tensor, bias: Tensor | None) -> Product:
    """8-bit arithmetic (oneDNN), with a scale for each token and each output. Without VNNI its sums would saturate."""
    narrow, scales = to_int8(weight)
    packed, scales = torch.ops.onednn.qlinear_prepack(narrow, [1024, weight.shape[1]]), scales.flatten()
    no_offsets = torch.zeros(len(scales), dtype=torch.long)
    bias = torch.zeros_like(scales) if bias is None else bias
    multiply = torch.ops.onednn.qlinear_pointwise.default

    def product(x: Tensor) -> Tensor:
        tokens, token_scales = kernels.quantize_rows(x.flatten(0, -2))
        y = multiply(tokens, 1.0, 128, packed, scales, no_offsets, None, 1.0, 0, torch.float32, "none", [], "")
        return torch.addcmul(bias, y, token_scales, out=y).view(*x.shape[:-1], -1)

    return product


def bfloat16_products(weight: Tensor, bias: Tensor | None) -> Product:
    """Bfloat16 arithmetic (oneDNN) between float32 inputs and outputs, for processors that have it in hardware."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), 1024)
    bias = None if bias is None else bias.bfloat16()
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x.bfloat16(), packed, bias, "none", [], "").float()


FP8_MAX = 448.0


def to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in 8 bits, and the float32 scales, as [rows, 1], that restore them."""
    scales = rows.abs().amax(-1, keepdim=True).float().clamp_(min=1e-12) / FP8_MAX
    return (rows / scales).to(torch.float8_e4m3fn), scales
