"""Norms, rotary embedding and activations, each in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.models.kernels.gpu.launch import dense_rows, power_of_two, tiles
from shardline.models.kernels.layout import Rotation

GATED_TILE = 1024
ROTATED_HEADS = 16


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    # Three axes describe some of a projection's heads without a copy.
    rows = dense_rows(x if x.ndim in (2, 3) else x.reshape(-1, width))
    inner, inner_stride = (rows.shape[1], rows.stride(1)) if rows.ndim == 3 else (1, 0)
    out = x.new_empty(x.shape)
    total = None if residual is None else x.new_empty(x.shape)
    padded = power_of_two(width)
    _add_rms_norm[(x.numel() // width,)](
        rows, None if residual is None else residual.contiguous(), weight, out, total,
        inner, rows.stride(0), inner_stride, eps,
        WIDTH=width, PADDED=padded, num_warps=min(16, max(1, padded // 256)),
    )  # fmt: skip
    return out, x if total is None else total


@triton.jit(do_not_specialize=["inner"])
def _add_rms_norm(
    x, residual, weight, out, total, inner, outer_stride, inner_stride, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr
):
    row, column = tl.program_id(0), tl.arange(0, PADDED)
    inside = column < WIDTH
    source = (row // inner).to(tl.int64) * outer_stride + (row % inner).to(tl.int64) * inner_stride
    place = row.to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    value = tl.load(x + source + column, inside, 0.0)
    if residual is not None:
        value = (value.to(tl.float32) + tl.load(residual + place, inside, 0.0).to(tl.float32)).to(value.dtype)
        tl.store(total + place, value, inside)
    exact = value.to(tl.float32)
    tl.store(out + place, exact * tl.rsqrt(tl.sum(exact * exact) / WIDTH + eps) * gain, inside)


def gated(x: Tensor, activation: str) -> Tensor:
    width = x.shape[-1] // 2
    rows = dense_rows(x if x.ndim == 2 else x.reshape(-1, 2 * width))
    out = x.new_empty(*x.shape[:-1], width)
    _gated[rows.shape[0], tiles(width, GATED_TILE)](
        rows, out, rows.stride(0), width, ACTIVATION=activation, TILE=GATED_TILE
    )
    return out


@triton.jit
def _gated(x, out, stride, width, ACTIVATION: tl.constexpr, TILE: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(x + row * stride + column, column < width, 0.0).to(tl.float32)
    up = tl.load(x + row * stride + width + column, column < width, 0.0).to(tl.float32)
    tl.store(out + row * width + column, activated(gate, ACTIVATION) * up, column < width)


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_pytorch_tanh":
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(z)) / 2 is sigmoid(2 z).
    elif ACTIVATION == "quick_gelu":
        y = x * tl.sigmoid(1.702 * x)
    elif ACTIVATION == "relu2":
        y = tl.where(x > 0, x * x, 0.0)
    else:
        tl.static_assert(ACTIVATION == "silu")
        y = x * tl.sigmoid(x)
    return y


def rotate(heads: Tensor, rotation: Rotation) -> None:
    _launch_rotate(heads, rotation, heads.shape[1], None, None)


def rotate_and_store(qkv: Tensor, rotation: Rotation, cache: Tensor, slots: Tensor) -> Tensor:
    query_heads = qkv.shape[1] - cache.shape[2]
    _launch_rotate(qkv, rotation, query_heads, cache, slots)
    return qkv[:, :query_heads]


def _launch_rotate(x: Tensor, rotation: Rotation, query_heads: int, cache: Tensor | None, slots: Tensor | None) -> None:
    tokens, heads, dim = x.shape
    cos, sin, interleaved = rotation
    pairs = cos.shape[-1] // 2
    _rotate[tokens, tiles(heads, ROTATED_HEADS)](
        x, cos.contiguous(), sin.contiguous(), cache, slots,
        *x.stride(), *((0, 0) if cache is None else cache.stride()[1:3]), query_heads, (heads - query_heads) // 2,
        DIM=dim, PADDED_DIM=power_of_two(dim), PAIRS=pairs, PADDED_PAIRS=power_of_two(pairs),
        INTERLEAVED=interleaved, HEADS=ROTATED_HEADS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots", "query_heads", "kv_heads"])
def _rotate(
    x, cos, sin, cache, slots, token_stride, head_stride, channel_stride, slot_stride, kv_stride, query_heads, kv_heads,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PAIRS: tl.constexpr, PADDED_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Queries turn in place, and keys on their way to the cache. A thread has both channels of a pair, so none race."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    pair = tl.arange(0, PADDED_PAIRS)[None, :]
    if INTERLEAVED:
        left, right = 2 * pair, 2 * pair + 1
    else:
        left, right = pair, pair + PAIRS
    source, angles = x + token * token_stride + head * head_stride, token * 2 * PAIRS
    is_pair = pair < PAIRS
    turns = is_pair & (head < query_heads + kv_heads)
    a = tl.load(source + left * channel_stride, turns, 0.0).to(tl.float32)
    b = tl.load(source + right * channel_stride, turns, 0.0).to(tl.float32)
    new_a = a * tl.load(cos + angles + left, is_pair, 0.0) + b * tl.load(sin + angles + left, is_pair, 0.0)
    new_b = b * tl.load(cos + angles + right, is_pair, 0.0) + a * tl.load(sin + angles + right, is_pair, 0.0)
    if cache is not None:
        stored = head - query_heads
        target = cache + tl.load(slots + token).to(tl.int64) * slot_stride + stored * kv_stride
        channel = tl.arange(0, PADDED_DIM)[None, :]
        unturned = (stored >= kv_heads) | (channel >= 2 * PAIRS)
        copied = unturned & (stored >= 0) & (stored < 2 * kv_heads) & (channel < DIM)
        tl.store(target + channel, tl.load(source + channel * channel_stride, copied), copied)
        tl.store(target + left, new_a, turns & (stored >= 0))
        tl.store(target + right, new_b, turns & (stored >= 0))
    tl.store(source + left * channel_stride, new_a, is_pair & (head < query_heads))
    tl.store(source + right * channel_stride, new_b, is_pair & (head < query_heads))
