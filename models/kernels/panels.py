"""Weights as a CPU's compiled product reads them: narrow, and in panels of columns that each lie in one piece."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

HAS_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512"
# A tile of results fills most of the vector registers.
TILE_ROWS, PANEL = (8, 32) if HAS_WIDE_VECTORS else (6, 16)


class Panels(NamedTuple):
    weights: Tensor
    """Float16 or int8, as [panels, inputs, PANEL]."""
    scales: Tensor
    bias: Tensor
    """Float32, one of each for every column of the panels."""
    inputs: int
    outputs: int


def to_panels(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Panels:
    outputs, inputs = weight.shape
    narrow, scales = to_int8(weight) if dtype == torch.int8 else _to_float16(weight)
    spare = -outputs % PANEL
    weights = F.pad(narrow, (0, 0, 0, spare)).view(-1, PANEL, inputs).transpose(1, 2).contiguous()
    bias = scales.new_zeros(outputs) if bias is None else bias
    return Panels(weights, F.pad(scales[:, 0], (0, spare)), F.pad(bias, (0, spare)), inputs, outputs)


def to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in 8 bits, and the scales, as [rows, 1], that restore them."""
    scales = rows.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 127
    return (rows / scales).round_().to(torch.int8), scales


def _to_float16(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Scaled by powers of two into float16's range, so that 16-bit checkpoints of either kind lose nothing."""
    scales = 2 ** (rows.abs().amax(-1, keepdim=True).clamp_(min=1e-30).log2().ceil() - 15)
    return (rows / scales).half(), scales
