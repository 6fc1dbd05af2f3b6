"""Stands in on a CPU for cuBLAS's fp8 product with a scale for each row, which older PyTorch has only for GPUs."""

from unittest import mock

import torch

ALIGNMENT = 16


def scaled_mm(a, b, scale_a, scale_b, bias=None, *, out_dtype, use_fast_accum=False):
    """Compute what `torch._scaled_mm` does, and refuse what it refuses on a GPU."""
    (rows, inputs), outputs = a.shape, b.shape[1]
    assert a.dtype == b.dtype == torch.float8_e4m3fn
    assert a.is_contiguous(), "the first matrix must be stored by rows"
    assert b.T.is_contiguous(), "the second matrix must be stored by columns"
    assert inputs % ALIGNMENT == outputs % ALIGNMENT == 0
    assert scale_a.dtype == scale_b.dtype == torch.float32
    assert (scale_a.shape, scale_b.shape) == ((rows, 1), (1, outputs))
    assert out_dtype == torch.bfloat16
    product = (a.float() @ b.float()) * scale_a * scale_b
    return (product if bias is None else product + bias).to(out_dtype)


def cublas_on(device):
    """Return a context in which `torch._scaled_mm` works on this device."""
    is_cpu = torch.device(device).type == "cpu"
    return mock.patch.object(torch, "_scaled_mm", scaled_mm if is_cpu else torch._scaled_mm)
