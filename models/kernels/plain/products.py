"""Matrix products with weights in panels or in fp8."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline.models.kernels.panels import Panels, from_panels

FP8_MAX = 448.0


def panel_product(x: Tensor, panels: Panels, starts: Tensor | None = None) -> Tensor:
    """This one leaves the inputs unrounded. With `starts`, the panels are a stack of matrices, each for the rows from
    its start to the next, and the rows before the first give zeros."""
    if starts is None:
        return F.linear(x, *from_panels(panels))
    result = x.new_zeros(len(x), panels.outputs)
    for data, (start, end) in zip(panels.data, pairwise(starts.tolist()), strict=True):
        if start < end:
            result[start:end] = panel_product(x[start:end], panels._replace(data=data))
    return result


def gemv(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    """Multiply one token by a weight. If the weight is fp8, `scales` restores its rows."""
    if scales is None:
        return F.linear(x, weight, bias)
    y = F.linear(x, weight.to(x.dtype)) * scales.view(-1)
    return (y if bias is None else y + bias).to(x.dtype)


def fp8_matmul(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply tokens by an fp8 weight, after rounding them to fp8 too, each with its own scale."""
    rounded, token_scales = to_fp8(x)
    y = F.linear(rounded.to(x.dtype), weight.to(x.dtype)) * token_scales * scales.view(-1)
    return (y if bias is None else y + bias).to(x.dtype)


def to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Round rows to 8 bits, and return them with the float32 scales, as [rows, 1], that restore them."""
    scales = rows.abs().amax(-1, keepdim=True).float().clamp_(min=1e-12) / FP8_MAX
    return (rows / scales).to(torch.float8_e4m3fn), scales
