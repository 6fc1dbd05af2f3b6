"""Pixels travel as bytes, a quarter of their size as floats, and are normalised on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.models.contract.prompt import Modality, Piece
from shardline.models.transfer import upload

AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
"""Arguments that make one of transformers' image processors stop before it normalises."""


def pixel_piece(pixels: Tensor, processor: Any, rows: int, cost: int, modality: Modality = "image") -> Piece:
    """`pixels` is [..., 3, height, width], from `processor` called with `AS_BYTES`."""
    unit = 1 / processor.rescale_factor if processor.do_rescale else 1
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    statistics = np.stack([np.broadcast_to(np.float32(value) * np.float32(unit), 3) for value in (mean, std)])
    return Piece(modality, {"pixels": pixels.to(torch.uint8).numpy(), "statistics": statistics}, rows, cost)


def blank_piece(shape: tuple[int, ...], rows: int, cost: int, modality: Modality = "image") -> Piece:
    arrays: dict[str, NDArray[Any]] = {"pixels": np.zeros(shape, np.uint8), "statistics": np.ones((2, 3), np.float32)}
    return Piece(modality, arrays, rows, cost)


def normalised(pieces: Sequence[Piece], like: Tensor) -> Tensor:
    """Equally sized pieces, stacked, on the device and in the type of `like`."""
    pixels = upload(np.stack([piece.arrays["pixels"] for piece in pieces]), like.device)
    mean, std = upload(pieces[0].arrays["statistics"].copy(), like.device).view(2, 3, 1, 1)
    return (pixels - mean).div_(std).to(like.dtype)
