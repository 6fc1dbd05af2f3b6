"""Runs each Triton kernel and its plain counterpart on the same random inputs. Importing this imports Triton.

A trial yields pairs of our result and the expected one, which is computed in float32.
"""

import random
from itertools import accumulate

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.kernels.gpu import attention, elementwise, experts, sampling
from shardline.models.kernels.gpu import products as gpu_products
from shardline.models.kernels.layout import Paging, Rotation
from shardline.models.kernels.plain import attention as plain_attention
from shardline.models.kernels.plain import elementwise as plain
from shardline.models.kernels.plain import experts as plain_experts
from shardline.models.kernels.plain import products as plain_products
from shardline.models.kernels.plain import sampling as plain_sampling
from tests.kernels.cublas import cublas_on

# Of the error's norm, relative to the result's. TF32 would give about 3e-4.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def assert_agree(pairs, tolerance=None):
    for ours, expected in pairs:
        assert ours.shape == expected.shape
        if not ours.is_floating_point():
            assert ours.tolist() == expected.tolist()
            continue
        # Row by row, so that one wrong token does not drown among the others.
        errors = (ours.float() - expected).flatten(1).norm(dim=1)
        sizes = expected.flatten(1).norm(dim=1)
        worst = float((errors / (sizes + sizes.mean())).max())
        assert worst <= (tolerance or TOLERANCES[ours.dtype]), (
            f"relative error {worst:.1e} in {ours.dtype} {tuple(ours.shape)}"
        )


class Trials:
    def __init__(self, device, dtype, seed=0, cached=None):
        self.device, self.dtype, self.cached = device, dtype, cached or dtype
        self.random = random.Random(seed)
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape, scale=1.0):
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(0, scale, generator=self.generator)

    def tensor(self, values, dtype=torch.int64):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def attention(
        self, heads, kv_heads, dim, window=None, cross=False, singles=3, longest=200, skipped_blocks=0, runs=2
    ):
        """Single tokens beside chunks of prompts, all of random lengths."""
        pick = self.random.randint
        counts = [1] * singles + sorted(pick(2, 40) for _ in range(runs))
        lengths = [count + pick(0, longest) for count in counts]
        return self.attention_over(counts, lengths, heads, kv_heads, dim, window, cross, skipped_blocks)

    def attention_over(self, counts, lengths, heads, kv_heads, dim, window=None, cross=False, skipped_blocks=0):
        """Sequences with these numbers of queries and of keys. With `cross`, tokens see any range of keys, or none."""
        pick = self.random.randint
        ranges = [
            sorted((pick(0, length), pick(0, length))) if cross else (0, length - count + index + 1)
            for count, length in zip(counts, lengths, strict=True)
            for index in range(count)
        ]
        if cross:
            ranges[0] = ranges[-2] = (0, 0)
        needed = [blocks_for(length) for length in lengths]
        blocks = iter(self.random.sample(range(1, sum(needed) + 1), sum(needed)))
        tables = self.tensor([[next(blocks) for _ in range(n)] + [0] * (max(needed) - n) for n in needed])
        first, end = self.tensor(ranges).T.contiguous()
        starts = self.tensor(list(accumulate(counts, initial=0)))
        used = self.normal(sum(needed) + 1, BLOCK_SIZE, 2 * kv_heads, dim).to(self.cached)
        cache = used.new_empty(skipped_blocks + len(used), *used.shape[1:])
        cache[skipped_blocks:] = used
        queries = self.normal(sum(counts), heads + 2, dim, scale=2)[:, :heads]

        def paging(tables):
            return Paging(starts[:0], tables, starts, first, end, counts, lengths)

        # Graphs keep their tables transposed.
        ours = paging((tables + skipped_blocks).T.contiguous().T if counts.count(1) % 2 else tables + skipped_blocks)
        with sdpa_kernel(SDPBackend.MATH):
            expected = plain_attention.paged_attention(queries.float(), used.float(), paging(tables), dim**-0.5, window)
        yield attention.paged_attention(queries, cache, ours, dim**-0.5, window), expected

    def rotation(self, heads, kv_heads, dim, channels, interleaved, skipped_blocks=0):
        tokens = self.random.randint(1, 9)
        angles = self.normal(tokens, 1, channels).float()
        rotation = Rotation(angles.cos(), angles.sin(), interleaved)
        qkv = self.normal(tokens, heads + 2 * kv_heads + 1, dim)[:, 1:]
        used = self.normal(2, BLOCK_SIZE, 2 * kv_heads, dim).to(self.cached)
        cache = used.new_empty(skipped_blocks + 2, *used.shape[1:])
        cache[skipped_blocks:] = used
        slots, expected = self.tensor(self.random.sample(range(2 * BLOCK_SIZE), tokens)), used.float()
        expected_queries = plain.rotate_and_store(qkv.float().clone(), rotation, expected, slots)
        yield elementwise.rotate_and_store(qkv, rotation, cache, slots + skipped_blocks * BLOCK_SIZE), expected_queries
        yield cache[skipped_blocks:].flatten(0, 1), expected.flatten(0, 1)

        x = self.normal(tokens, heads + 1, dim)
        expected = x.float().clone()
        plain.rotate(expected[:, :heads], rotation)
        elementwise.rotate(x[:, :heads], rotation)
        yield x, expected

    def norm(self, width):
        weight = self.normal(width)
        for x in (self.normal(self.random.randint(1, 9), width), self.normal(3, 5, 2 * width)[:, 1:3, :width]):
            for residual in (None, self.normal(*x.shape)):
                expected = plain.add_rms_norm(x.float(), _float(residual), weight.float(), 1e-2)
                yield from zip(elementwise.add_rms_norm(x, residual, weight, 1e-2), expected, strict=True)

    def gated(self, width, activation):
        x = self.normal(self.random.randint(1, 9), 2 * width + 16, scale=2)[:, 16:]
        yield elementwise.gated(x, activation), plain.gated(x.float(), activation)

    def experts(self, count, hidden, width, k, activation, tokens=(1, 150)):
        gate_up = self.normal(count, 2 * width, hidden, scale=hidden**-0.5)
        down = self.normal(count, hidden, width, scale=width**-0.5)
        for rows in tokens:
            x, weights = self.normal(rows, hidden), self.normal(rows, k).float()
            chosen = self.tensor([self.random.sample(range(-1, count), k) for _ in range(rows)])
            chosen[1:2] = -1
            yield (
                experts.experts(x, gate_up, down, chosen, weights, activation),
                plain_experts.experts(x.float(), gate_up.float(), down.float(), chosen, weights, activation),
            )

    def sampling(self, vocabulary, rows=24):
        logits = self.normal(rows, vocabulary, scale=2).float()
        logits[::2] = logits[::2].bfloat16()  # These rows have ties, as real logits do.
        logits[::3, ::5] = -torch.inf

        def column(*choices, dtype=torch.float32):
            return self.tensor(self.random.choices(choices, k=rows), dtype)

        arguments = (
            column(0, 0.6, 1, 1, 2),
            column(0, 0, 1, 3, 50, vocabulary - 1, 2 * vocabulary, dtype=torch.int32),
            column(1, 0.9, 0.5, 0.05),
            column(0, 0, 0.02, 0.4),
            self.tensor([[self.random.getrandbits(32) - 2**31 for _ in "ab"] for _ in range(rows)], torch.int32),
        )
        yield sampling.sample(logits, *arguments), plain_sampling.sample(logits, *arguments)

    def product(self, inputs, outputs, biased):
        weight, bias = self.normal(outputs, inputs, scale=inputs**-0.5), self.normal(outputs) if biased else None
        x = self.normal(1, inputs)
        yield gpu_products.gemv(x, weight, None, bias), F.linear(x.float(), weight.float(), _float(bias))

    def fp8_product(self, inputs, outputs, biased):
        """For bfloat16, and sizes that are multiples of 16."""
        weight = self.normal(outputs, inputs, scale=inputs**-0.5) * self.normal(outputs, 1)
        bias = self.normal(outputs) if biased else None
        packed, restored = (*plain_products.to_fp8(weight), bias), _through_fp8(weight)
        x = self.normal(1, inputs)
        yield gpu_products.gemv(x, *packed), F.linear(x.float(), restored, _float(bias))
        x = self.normal(2, 3, inputs) * self.normal(2, 3, 1)
        with cublas_on(self.device):
            ours = gpu_products.fp8_matmul(x, *packed)
        yield ours, F.linear(_through_fp8(x), restored, _float(bias))


def trial_case(trial, dtype=torch.bfloat16, **arguments):
    """Return a function that runs this trial on CPU tensors, and returns its pairs."""
    return lambda: list(getattr(Trials("cpu", dtype), trial)(**arguments))


def _float(tensor):
    return None if tensor is None else tensor.float()


def _through_fp8(x):
    small, scales = plain_products.to_fp8(x)
    return small.float() * scales


def random_calls(seed):
    """Names of trials, each with arguments that between them reach every branch."""
    pick = random.Random(seed).randint
    kv_heads = pick(1, 2)
    return [
        ("attention", (kv_heads * pick(2, 7), kv_heads, 64)),
        ("attention", (2, 2, 128, None, True)),
        ("attention", (4, 1, 256, pick(5, 90), False, 2)),
        ("attention", (pick(17, 20), 1, pick(3, 11) * 4, None, False, 1, 40)),
        ("rotation", (pick(15, 20), pick(1, 4), 64, 64, False)),
        ("rotation", (pick(1, 9), pick(1, 4), 80, 40, False)),
        ("rotation", (pick(1, 9), pick(1, 4), 128, 96, True)),
        ("norm", (pick(3, 3000),)),
        *(("gated", (pick(3, 1500), activation)) for activation in plain.ACTIVATIONS),
        ("experts", (pick(3, 5), pick(65, 140), pick(33, 70), pick(2, 3), "silu")),
        ("sampling", (pick(4100, 6000),)),
        ("sampling", (pick(5, 60),)),
        ("product", (pick(1030, 2000), pick(5, 40), True)),
        ("product", (pick(5, 100), pick(5, 40), False)),
    ]
