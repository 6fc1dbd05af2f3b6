"""Matrix products, with the weight in whichever form a device multiplies fastest."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline.models import kernels
from shardline.models.kernels.panels import Format, to_panels
from shardline.models.kernels.plain.products import to_fp8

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


class GpuProduct:
    """Multiplies by a weight as it was loaded: through cuBLAS, or for one token through `gemv` where that is faster."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self.uses_gemv = True
        """A starting rank times both ways, and clears this if cuBLAS is faster."""
        self._inputs = weight.shape[1]

    def __call__(self, x: Tensor) -> Tensor:
        if self.uses_gemv and x.numel() == self._inputs:
            return kernels.gemv(x, self.weight, None, self.bias)
        return F.linear(x, self.weight, self.bias)


def fp8(weight: Tensor, bias: Tensor | None) -> Product:
    """Round a weight to fp8, with a scale for each output, unless cuBLAS could not then multiply by it."""
    outputs, inputs = weight.shape
    if weight.dtype != torch.bfloat16 or outputs % 16 or inputs % 16:
        return GpuProduct(weight, bias)
    rounded, scales = to_fp8(weight)
    return lambda x: (kernels.gemv if x.numel() == inputs else kernels.fp8_matmul)(x, rounded, scales, bias)
