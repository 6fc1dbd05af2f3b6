"""Matrix products, with the weight in whichever form a device multiplies fastest."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Product = Callable[[Tensor], Tensor]
Packer = Callable[[Tensor, Tensor | None], Product]
"""Takes a weight and a bias."""


def plain(weight: Tensor, bias: Tensor | None) -> Product:
    return lambda x: F.linear(x, weight, bias)


def half_weights(weight: Tensor, bias: Tensor | None) -> Product:
    """Float32 arithmetic on float16 weights (FBGEMM), which halves what a decode step reads from memory."""
    low, high = weight.aminmax()
    if max(-float(low), float(high)) > torch.finfo(torch.float16).max:
        return plain(weight, bias)
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, packed)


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
