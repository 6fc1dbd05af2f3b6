"""The compiled CPU kernels equal their plain counterparts, on any number of threads."""

from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from shardline.models.kernels import cpu, panels, products
from shardline.models.kernels.plain import attention as plain_attention
from shardline.models.kernels.plain import elementwise as plain
from shardline.models.kernels.plain import products as plain_products
from tests.kernels import trials
from tests.kernels.trials import assert_agree


@pytest.fixture(params=range(6))
def trial(request):
    """The GPU's trials, aimed at the CPU's kernels. Most get dense inputs, since strided ones fall back to plain."""

    def dense(kernel):
        return lambda *arguments: kernel(*(x.contiguous() if torch.is_tensor(x) else x for x in arguments))

    before = torch.get_num_threads()
    torch.set_num_threads(request.param % 3 + 1)
    kernels = {name: dense(getattr(cpu, name)) if request.param else getattr(cpu, name) for name in cpu.__all__}
    stand_in = mock.Mock(rotate=plain.rotate, **kernels)
    with mock.patch.multiple(trials, attention=stand_in, elementwise=stand_in):
        yield trials.Trials("cpu", torch.float32, request.param)
    torch.set_num_threads(before)


def test_paged_attention(trial):
    for heads, kv_heads, dim in [(9, 3, 64), (1, 1, 8), (4, 1, 256), (2, 2, 72)]:
        for options in ({}, {"window": 20}, {"cross": True}, {"singles": 0}, {"singles": 8, "longest": 700}):
            assert_agree(trial.attention(heads, kv_heads, dim, **options))


def test_full_attention(trial):
    pick = trial.random.randint
    qkv = trial.normal(pick(1, 3), pick(1, 200), 3 * pick(1, 4), trial.random.choice([8, 64, 72]))
    assert_agree([(cpu.full_attention(qkv), plain_attention.full_attention(qkv))])


def test_norm_rotation_and_activation(trial):
    for width in (1, 77, 9000):
        assert_agree([*trial.norm(width), *trial.gated(width, "silu"), *trial.gated(width, "gelu")])
    for channels, interleaved in [(64, False), (64, True), (32, False)]:
        assert_agree(trial.rotation(9, 3, 64, channels, interleaved))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_panel_product(trial, dtype):
    for rows in (1, 7, 9, 101):
        inputs, outputs = trial.random.randint(1, 600), trial.random.randint(1, 600)
        x, bias = trial.normal(2, rows, inputs), trial.random.choice([None, trial.normal(outputs)])
        packed = panels.to_panels(trial.normal(outputs, inputs), bias, dtype)
        assert_agree([(cpu.panel_product(x, packed), plain_products.panel_product(x, packed))])


def test_quantize_rows(trial):
    rows = trial.normal(9, trial.random.randint(1, 900))
    rows[3] = 0
    (narrow, scales), (expected, expected_scales) = cpu.quantize_rows(rows), plain_products.quantize_rows(rows)
    torch.testing.assert_close(scales, expected_scales, rtol=1e-6, atol=0)
    assert (narrow.int() - expected).abs().max() <= 1
    assert (narrow != expected).sum() <= 2  # Exact halves may round either way.


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_16_bit_weights_of_any_size_lose_nothing(size):
    weight, x = (torch.randn(40, 50) * size).bfloat16().float(), torch.eye(50)
    assert torch.equal(products.half_weights(weight, None)(x), weight.T)


@pytest.mark.parametrize(
    ("packer", "is_supported"),
    [
        (products.int8_weights, True),
        (products.int8_products, torch.cpu._is_vnni_supported()),
        (products.bfloat16_products, torch.cpu._is_avx512_bf16_supported()),
    ],
)
def test_narrow_products_are_near_the_true_one(packer, is_supported):
    if not is_supported:
        pytest.skip("this processor lacks the instructions")
    weight, bias, x = torch.randn(96, 200), torch.randn(96), torch.randn(2, 30, 200)
    expected = F.linear(x, weight, bias)
    assert (packer(weight, bias)(x) - expected).norm() < 0.02 * expected.norm()
