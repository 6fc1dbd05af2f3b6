"""Stands in for the operations that CUDA's libraries run, with the conditions that those put on their arguments."""

from functools import partial

import torch

from tests.simulated_gpu.state import card
from tests.simulated_gpu.tensors import map_tensors

aten = torch.ops.aten


def in_float32(operation, *args, **kwargs):
    """Multiply with float32 sums, as a GPU does. Most CPUs are also very slow at 16-bit products."""
    dtype = args[0].dtype
    assert all(each.dtype is dtype for each in args[:3] if isinstance(each, torch.Tensor)), "the types differ"
    return operation(*map_tensors(torch.Tensor.float, args), **kwargs).to(dtype)


def attention(queries, keys, values, attn_mask=None, *args, **kwargs):
    """Attend with a fused kernel's strides, and like it keep no scores in the GPU's memory."""
    batch, heads, tokens, _ = queries.shape
    out = queries.new_zeros(batch, tokens, heads, values.shape[-1]).transpose(1, 2)
    if card.phase == "sizing the KV cache":
        return out  # The largest images would take a CPU minutes, and only their memory matters.
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.float()
    wide = queries.float(), keys.float(), values.float()
    return out.copy_(aten.scaled_dot_product_attention(*wide, attn_mask, *args, **kwargs))


def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    assert card.capability >= (8, 9), "this GPU has no fp8 products"
    assert a.stride(1) == b.stride(0) == 1, "the first matrix must be by rows, and the second by columns"
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0
    assert (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
    assert all(scale.is_contiguous() and scale.dtype is torch.float32 for scale in (scale_a, scale_b))
    assert out_dtype is torch.bfloat16
    return (a.float() @ b.float() * scale_a * scale_b + (0 if bias is None else bias)).to(out_dtype)


def softmax(x, dim, half_to_float):
    """Only CUDA's softmax can widen its input."""
    return aten._softmax(x.float() if half_to_float else x, dim, False)


STAND_INS = {
    aten._scaled_mm.default: scaled_mm,
    aten._softmax.default: softmax,
    aten.rms_norm.default: aten.rms_norm.default,
    aten.scaled_dot_product_attention.default: attention,
    **{
        product: partial(in_float32, product)
        for product in (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default)
    },
}
"""Each is one launch, and is called with CPU tensors."""
