"""Weights as a CPU's compiled product reads them: integers, in panels of columns that each lie in one piece."""

import sys
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

CAPABILITY = torch.backends.cpu.get_cpu_capability()
CAN_COMPILE = sys.platform == "linux" and CAPABILITY in ("AVX2", "AVX512")
# A tile of results fills most of the vector registers.
TILE_ROWS, PANEL = (8, 32) if CAPABILITY == "AVX512" else (6, 16)
PANEL_HEADER = 8 * PANEL
"""Bytes: a float32 scale for each column, and then a bias for each."""

INPUT_NORM, WEIGHT_NORM = 32_700, 65_000
"""The lengths that vectors of 16-bit integers are scaled to. No dot product of two exceeds the product of their
lengths, so it fits 32 bits. It is still more exact than a product in bfloat16."""


class Format(IntEnum):
    """The bits of a weight, and of an input."""

    W16_X16 = 0
    W8_X16 = 1
    W8_X8 = 2

    @property
    def group(self) -> int:
        """The inputs that one instruction multiplies and sums, for each column."""
        return 4 if self is Format.W8_X8 else 2


class Panels(NamedTuple):
    data: Tensor
    """For each panel, the bytes of its header and of [inputs / group, PANEL, group] weights."""
    format: Format
    inputs: int
    outputs: int


def to_panels(weight: Tensor, bias: Tensor | None, format: Format) -> Panels:
    outputs, inputs = weight.shape
    narrow, scales = _to_int16(weight) if format is Format.W16_X16 else to_int8(weight)
    spare = -outputs % PANEL
    narrow = F.pad(narrow, (0, -inputs % 4, 0, spare))
    if format is Format.W8_X8:
        narrow = narrow.view(torch.uint8) ^ 128  # The instruction wants one side unsigned.
    weights = narrow.view(len(narrow) // PANEL, PANEL, -1, format.group).transpose(1, 2).flatten(1)
    header = [
        F.pad(each, (0, spare)).view(-1, PANEL) for each in (scales[:, 0], scales[:, 0] * 0 if bias is None else bias)
    ]
    return Panels(torch.cat([part.view(torch.uint8) for part in (*header, weights)], 1), format, inputs, outputs)


def from_panels(panels: Panels) -> tuple[Tensor, Tensor]:
    """The weight and the bias, in float32."""
    data, format, inputs, outputs = panels
    scales, bias = data[:, :PANEL_HEADER].view(torch.float32).view(-1, 2, PANEL).transpose(0, 1).flatten(1)
    narrow = data[:, PANEL_HEADER:] ^ 128 if format is Format.W8_X8 else data[:, PANEL_HEADER:]
    narrow = narrow.view(torch.int16 if format is Format.W16_X16 else torch.int8)
    weight = narrow.view(len(data), -1, PANEL, format.group).transpose(1, 2).reshape(len(scales), -1)
    return weight[:outputs, :inputs] * scales[:outputs, None], bias[:outputs]


def to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in 8 bits, and the scales, as [rows, 1], that restore them."""
    scales = rows.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 127
    return (rows / scales).round_().to(torch.int8), scales


def _to_int16(rows: Tensor) -> tuple[Tensor, Tensor]:
    by_largest = rows.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / INPUT_NORM
    scales = by_largest * ((rows / by_largest).norm(dim=-1, keepdim=True) / WEIGHT_NORM).clamp_(min=1)
    return (rows / scales).round_().to(torch.int16), scales
