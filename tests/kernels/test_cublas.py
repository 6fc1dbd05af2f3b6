"""The stand-in for cuBLAS takes PyTorch's arguments and gives its result."""

import pytest
import torch

from shardline.models.kernels.plain.products import to_fp8
from tests.kernels.cublas import scaled_mm


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this PyTorch may have no scales by row on a CPU")
def test_the_stand_in_equals_pytorch():
    generator = torch.Generator().manual_seed(0)
    x, x_scales = to_fp8(torch.randn(5, 32, generator=generator))
    weight, weight_scales = to_fp8(torch.randn(16, 32, generator=generator))
    arguments = x, weight.T, x_scales, weight_scales.view(1, -1), torch.randn(16, generator=generator).bfloat16()
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
    torch.testing.assert_close(scaled_mm(*arguments, **options), torch._scaled_mm(*arguments, **options))
