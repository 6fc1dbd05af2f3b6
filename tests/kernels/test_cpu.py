"""The compiled CPU kernels equal their plain counterparts, on any number of threads."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from shardline.models import kernels
from shardline.models.blocks.experts import Experts, Routing, route
from shardline.models.kernels import cpu, panels, products
from shardline.models.kernels.layout import HALF_MAX, Rotation
from shardline.models.kernels.panels import Format
from shardline.models.kernels.plain import attention as plain_attention
from shardline.models.kernels.plain import elementwise as plain
from shardline.models.kernels.plain import products as plain_products
from shardline.models.loading.building import building
from shardline.models.parallel.group import Group
from tests.kernels import trials
from tests.kernels.trials import TOLERANCES, assert_agree

ROUNDED = 5e-4
"""The error that rounding to 16-bit integers may leave."""
ERRORS = {Format.W16_X16: ROUNDED, Format.W8_X16: 1e-2, Format.W8_X8: 1e-2}
each_format = pytest.mark.parametrize("format", list(Format)[: None if torch.cpu._is_vnni_supported() else -1])


@pytest.fixture(params=range(6))
def trial(request):
    """The GPU's trials, aimed at the CPU's kernels. Most get dense inputs, since strided ones fall back to plain."""

    def dense(kernel):
        return lambda *arguments: kernel(*(x.contiguous() if torch.is_tensor(x) else x for x in arguments))

    before = torch.get_num_threads()
    torch.set_num_threads(request.param % 3 + 1)
    compiled = {name: dense(getattr(cpu, name)) if request.param else getattr(cpu, name) for name in cpu.__all__}
    stand_in = mock.Mock(rotate=plain.rotate, **compiled)
    with mock.patch.multiple(trials, attention=stand_in, elementwise=stand_in, sampling=stand_in):
        yield trials.Trials("cpu", torch.float32, request.param)
    torch.set_num_threads(before)


@pytest.mark.parametrize("cached", [torch.float32, torch.float16])
def test_paged_attention(trial, cached):
    trial.cached = cached
    for heads, kv_heads, dim in [(9, 3, 64), (1, 1, 7), (4, 1, 256), (2, 2, 72)]:
        for options in ({}, {"window": 20}, {"cross": True}, {"singles": 0}, {"singles": 8, "longest": 700}):
            assert_agree(trial.attention(heads, kv_heads, dim, **options), TOLERANCES[cached])


@pytest.mark.parametrize("cached", [torch.float32, torch.float16])
def test_attention_of_single_tokens_is_exact(trial, cached):
    trial.cached = cached
    for heads, kv_heads, dim in [(9, 3, 64), (1, 1, 16), (4, 1, 256)]:
        for options in ({}, {"window": 20}, {"cross": True}, {"singles": 1}, {"singles": 8, "longest": 700}):
            assert_agree(trial.attention(heads, kv_heads, dim, runs=0, **options))


def test_paged_attention_over_several_spans_of_keys(trial):
    """Windows and ranges begin and end anywhere in a span, and some rows of a tile see none of one."""
    trial.cached = torch.float16
    for options in ({}, {"window": 600}, {"cross": True}):
        assert_agree(trial.attention_over([9, 40, 600], [1025, 1700, 1100], 2, 1, 72, **options), ROUNDED)


def test_full_attention(trial):
    pick = trial.random.randint
    qkv = trial.normal(pick(1, 3), pick(1, 200), 3 * pick(1, 4), trial.random.choice([8, 64, 72]))
    expected = plain_attention.full_attention(qkv, True)
    assert torch.equal(cpu.full_attention(qkv, True), expected)
    assert_agree([(cpu.full_attention(qkv, False), expected)], ROUNDED)


def test_norm_rotation_and_activation(trial):
    for width in (1, 77, 9000):
        assert_agree(trial.norm(width))
        for activation in plain.ACTIVATIONS:
            x = trial.normal(2, 3, width, scale=30)
            assert_agree([(cpu.activate(x.clone(), activation), plain.activate(x, activation))])
            assert_agree(trial.gated(width, activation))
    for trial.cached in (torch.float32, torch.float16):
        for channels, interleaved in [(64, False), (64, True), (32, False)]:
            assert_agree(trial.rotation(9, 3, 64, channels, interleaved))


def test_sampling(trial):
    for vocabulary in (2, 50, 5000, 50_000):
        assert_agree(trial.sampling(vocabulary))


@pytest.mark.parametrize("temperature", [1e-44, 1e-3])
def test_a_tiny_temperature_takes_the_likeliest_token(temperature):
    logits, ones = torch.randperm(99)[None].float(), torch.ones(1)
    token = cpu.sample(logits, ones * temperature, 0 * ones, ones / 2, 0 * ones, torch.ones(1, 2).int())
    assert token == logits.argmax()


@pytest.mark.parametrize("implementation", [cpu, plain_products])
def test_experts_in_panels(trial, implementation):
    with building("cpu", torch.float32), mock.patch.object(kernels, "panel_product", implementation.panel_product):
        experts = Experts(Group(), range(5), 70, 45, "silu").requires_grad_(False)
        experts.gate_up.normal_(0, 0.1), experts.down.normal_(0, 0.1)
        x, routing = trial.normal(150, 70), route(trial.normal(150, 5), 2).without(trial.normal(150, 1) > 1)
        expected = experts(x, routing)
        experts.pack(Format.W16_X16)
        assert_agree([(experts(x, routing), expected)], ROUNDED)
        assert_agree([(experts(x[:9], Routing(*(each[:9] for each in routing))), expected[:9])], ROUNDED)


@pytest.mark.parametrize("implementation", [cpu, plain])
def test_a_float16_cache_holds_no_infinity(implementation):
    cache, unturned = torch.zeros(1, 16, 2, 8).half(), Rotation(torch.ones(1, 1, 8), torch.zeros(1, 1, 8))
    implementation.rotate_and_store(torch.full((1, 3, 8), -1e9), unturned, cache, torch.tensor([2]))
    assert cache[0, 2].unique().tolist() == [-HALF_MAX]


@each_format
def test_panel_product(trial, format):
    for rows in (1, 7, 9, 101):
        inputs, outputs = trial.random.randint(1, 600), trial.random.randint(1, 600)
        weight, bias = trial.normal(outputs, inputs), trial.random.choice([None, trial.normal(outputs)])
        x, packed = trial.normal(2, rows, inputs), panels.to_panels(weight, bias, format)
        assert_agree([(plain_products.panel_product(x, packed), F.linear(x, weight, bias))], ERRORS[format])
        if format is Format.W8_X8:
            x = torch.mul(*panels.to_int8(x))
        assert_agree([(cpu.panel_product(x, packed), plain_products.panel_product(x, packed))], ROUNDED)


@each_format
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
@pytest.mark.parametrize("inputs", [1, 4, 5000, 30_000])
def test_the_largest_sums_do_not_overflow(format, size, inputs):
    """Those are of vectors that point the same way, or opposite ways."""
    vectors = torch.stack([torch.ones(inputs), -torch.ones(inputs), torch.eye(1, inputs)[0], torch.zeros(inputs)])
    ours = cpu.panel_product(vectors * size, panels.to_panels(vectors / size, None, format))
    torch.testing.assert_close(ours, vectors @ vectors.T, rtol=5e-3, atol=0)


@pytest.mark.parametrize("outlier", [1, 1000])
@pytest.mark.parametrize("inputs", [576, 14336])
def test_16_bit_integers_are_more_exact_than_a_bfloat16_product(inputs, outlier):
    weight, x = torch.randn(64, inputs).bfloat16().float(), torch.randn(200, inputs)
    x[:, 3] *= outlier
    true, ours = F.linear(x, weight), cpu.panel_product(x, panels.to_panels(weight, None, Format.W16_X16))
    assert (ours - true).norm() < (F.linear(x.bfloat16(), weight.bfloat16()) - true).norm()


@each_format
def test_a_row_is_multiplied_alike_in_any_batch(format):
    product = partial(cpu.panel_product, panels=panels.to_panels(torch.randn(300, 333), None, format))
    x = torch.randn(70, 333)
    x[0] = torch.nan
    assert torch.equal(product(x)[1:], torch.cat([product(row[None]) for row in x[1:]]))


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="this processor lacks the instructions")
def test_bfloat16_products_are_near_the_true_one():
    weight, bias, x = torch.randn(96, 200), torch.randn(96), torch.randn(2, 30, 200)
    assert_agree([(products.bfloat16_products(weight, bias)(x), F.linear(x, weight, bias))], TOLERANCES[torch.bfloat16])
