"""A vision transformer for frames of any size. All their patches run end to end, and attend within their frame.

Patches go in squares of `merge` by `merge`, so that those which later become one embedding are neighbours.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardline.models import kernels
from shardline.models.blocks.mlp import MLP
from shardline.models.blocks.pixels import normalised
from shardline.models.blocks.rotary import Rotary, rotary_frequencies
from shardline.models.contract.prompt import Indices, Piece, Prompt
from shardline.models.kernels.layout import Rotation
from shardline.models.parallel.group import Group
from shardline.models.parallel.layers import JoinedQKVLinear, RowLinear
from shardline.models.parallel.split import own_heads
from shardline.models.transfer import upload


class Grid(NamedTuple):
    """A run of equally sized frames, measured in patches."""

    frames: int
    rows: int
    columns: int


def cell_side(vision: Any) -> int:
    """The side of the square that becomes one embedding, in pixels."""
    return vision.patch_size * vision.spatial_merge_size


def fit_cells(
    height: int, width: int, side: int, least_pixels: int, most_pixels: int, frames: int = 1
) -> tuple[int, int]:
    """The rows and columns of square cells that keep an image closest to its size and shape, within an area.

    `frames` such images share the area."""
    least_pixels, most_pixels = max(least_pixels, 1), max(most_pixels, frames * side**2)
    most, pixels = most_pixels // (frames * side**2), frames * height * width
    rows, columns = round(height / side), round(width / side)
    if frames * rows * columns * side**2 < least_pixels:
        growth = math.sqrt(least_pixels / pixels)
        rows, columns = (math.ceil(length * growth / side) for length in (height, width))
    if rows * columns > most:
        excess = math.sqrt(pixels / most_pixels)
        # A sliver keeps one cell across, and gives up its shape to stay within the area.
        rows, columns = (min(most, max(1, math.floor(length / excess / side))) for length in (height, width))
    return rows, columns


def grid_positions(prompt: Prompt, shapes: Sequence[tuple[int, int, int]]) -> Indices:
    """Time, row and column for each token. Text counts on all three, and resumes past a grid's largest."""
    length, places = len(prompt.token_ids), np.concatenate([span.positions for span in prompt.spans])
    steps, offsets = np.ones(length, np.int64), np.zeros((3, length), np.int64)
    runs = np.split(places, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    for run, shape in zip(runs, shapes, strict=True):
        offsets[:, run] = np.indices(shape).reshape(3, -1)
        steps[run] = 0
        steps[run[-1]] = max(shape)
    return steps.cumsum() - steps + offsets


def pixel_runs(pieces: Sequence[Piece], like: Tensor) -> list[Tensor]:
    """Each run of equally sized pieces, normalised and stacked."""
    return [normalised(list(run), like) for _, run in groupby(pieces, lambda piece: piece.arrays["pixels"].shape)]


def cut_patches(frames: Tensor, patch: int, merge: int) -> tuple[Tensor, Grid]:
    """[frames, channels, height, width] to [patches, channels * patch * patch]."""
    grid = Grid(len(frames), frames.shape[2] // patch, frames.shape[3] // patch)
    cells = frames.unflatten(3, (-1, merge, patch)).unflatten(2, (-1, merge, patch))
    return cells.permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(math.prod(grid), -1), grid


class GridRotary(nn.Module):
    """Half of a head's frequencies turn with a patch's row, and half with its column."""

    def __init__(self, vision: Any) -> None:
        super().__init__()
        head_dim = vision.hidden_size // vision.num_heads
        theta = (getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 10000.0)
        frequencies = rotary_frequencies({"rope_type": "default", "rope_theta": theta}, head_dim // 2)
        axes = torch.arange(2, device="cpu").repeat_interleave(len(frequencies))
        self.rotary = Rotary(frequencies.repeat(2), axes=axes)
        self.merge = vision.spatial_merge_size

    def forward(self, grids: Sequence[Grid]) -> Rotation:
        merge, positions = self.merge, []
        for frames, rows, columns in grids:
            squares = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
            positions.append(np.tile(squares.swapaxes(2, 3).reshape(2, -1), frames))
        return self.rotary(upload(np.hstack(positions), self.rotary.axes.device))


class GridAttention(nn.Module):
    def __init__(self, group: Group, width: int, heads: int) -> None:
        super().__init__()
        held = own_heads(group, heads, heads, width // heads)
        self.qkv = JoinedQKVLinear(width, held, bias=True)
        self.proj = RowLinear(group, held.query.times(held.dim), width, bias=True)

    def forward(self, x: Tensor, rotation: Rotation, grids: Sequence[Grid]) -> Tensor:
        qkv, results = self.qkv(x), []
        kernels.rotate(qkv[:, : qkv.shape[1] // 3 * 2], rotation)
        for grid, run in zip(grids, qkv.split([math.prod(grid) for grid in grids]), strict=True):
            frames = run.unflatten(0, (grid.frames, -1))
            results.append(kernels.full_attention(frames, self.qkv.is_exact).flatten(0, 1))
        return self.proj(results[0] if len(results) == 1 else torch.cat(results))


class GridLayer(nn.Module):
    def __init__(self, group: Group, width: int, inner: int, heads: int, activation: str, eps: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps)
        self.attn = GridAttention(group, width, heads)
        self.norm2 = nn.LayerNorm(width, eps)
        self.mlp = MLP(group, width, inner, activation)

    def forward(self, x: Tensor, rotation: Rotation, grids: Sequence[Grid]) -> Tensor:
        """`x` is [patches, width]."""
        x = self.attn(self.norm1(x), rotation, grids).add_(x)
        return self.mlp(self.norm2(x)).add_(x)
