"""Rotary position embedding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardline.models.errors import SetupError
from shardline.models.kernels.layout import Rotation


class Rotary(nn.Module):
    """Turns a step's positions into the tables that all its layers rotate by."""

    frequencies: Tensor
    axes: Tensor

    def __init__(self, frequencies: Tensor, interleaved: bool = False, axes: Tensor | None = None) -> None:
        """`axes` says which axis of the positions drives each frequency."""
        super().__init__()
        self.interleaved = interleaved
        axes = torch.zeros_like(frequencies, dtype=torch.long) if axes is None else axes
        # Negating one partner's angle leaves the cosine as it is and gives the sine its sign.
        pair_axis = 1 if interleaved else 0
        self.register_buffer("frequencies", torch.stack([-frequencies, frequencies], pair_axis).flatten(), False)
        self.register_buffer("axes", torch.stack([axes, axes], pair_axis).flatten(), False)

    def forward(self, positions: Tensor) -> Rotation:
        angles = (positions.T[:, self.axes] * self.frequencies).contiguous().unsqueeze(1)
        return Rotation(angles.cos(), angles.sin(), self.interleaved)


def rotary_frequencies(parameters: Mapping[str, Any], head_dim: int) -> Tensor:
    """From a config's `rope_parameters`."""
    channels = int(head_dim * parameters.get("partial_rotary_factor", 1))
    exponents = torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels
    frequencies: Tensor = 1 / parameters["rope_theta"] ** exponents
    match parameters["rope_type"]:
        case "default":
            return frequencies
        case "linear":
            return frequencies / float(parameters["factor"])
        case "llama3":
            turns = frequencies * float(parameters["original_max_position_embeddings"]) / (2 * torch.pi)
            low, high = float(parameters["low_freq_factor"]), float(parameters["high_freq_factor"])
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            return torch.lerp(frequencies / float(parameters["factor"]), frequencies, kept)
        case other:
            raise SetupError(f"The rotary scaling {other!r} is not supported; default, linear and llama3 are.")
