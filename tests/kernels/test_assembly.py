"""The Triton kernels compile to code that can be fast, at the sizes of published models."""

from functools import cache

import pytest
import torch

from shardline.models.kernels.gpu import products
from tests.kernels import assembly
from tests.kernels.compiled import compiling_for
from tests.kernels.trials import trial_case

pytestmark = [pytest.mark.kernels, pytest.mark.simulated_gpu]
each_architecture = pytest.mark.parametrize("architecture", [80, 90])

SHARED_MEMORY_BYTES = 99 * 1024
"""The least that a supported card gives a program. It is the limit of sm_86 and sm_89."""

CASES = [
    trial_case("attention", heads=3, kv_heads=1, dim=64),
    trial_case("attention", heads=4, kv_heads=1, dim=128),
    trial_case("attention", heads=1, kv_heads=1, dim=128, dtype=torch.float16),
    trial_case("attention", heads=4, kv_heads=1, dim=256, window=512),
    trial_case("rotation", heads=32, kv_heads=8, dim=128, channels=128, interleaved=False),
    trial_case("norm", width=4096),
    trial_case("gated", width=11008, activation="silu"),
    trial_case("experts", count=2, hidden=2048, width=768, k=2, activation="silu"),
    trial_case("sampling", vocabulary=32064, rows=2),
    trial_case("product", inputs=4096, outputs=64, biased=False),
    trial_case("product", inputs=4096, outputs=64, biased=False, dtype=torch.float16),
]
FP8_CASE = trial_case("fp8_product", inputs=11008, outputs=64, biased=True)


def compile_cases(architecture, cases):
    with compiling_for(architecture) as kernels:
        for case in cases:
            case()
    return kernels


@cache
def all_kernels(architecture):
    return compile_cases(architecture, [*CASES, FP8_CASE] if architecture >= 89 else CASES)


def named(name, architecture):
    """Return every variant of one kernel."""
    variants = [kernel for kernel in all_kernels(architecture) if kernel.name == name]
    assert variants
    return variants


def describe(kernel):
    constants = [f"{kernel.src.fn.arg_names[index]}={value}" for (index,), value in kernel.src.constants.items()]
    return f"{kernel.name}({', '.join(constants)})"


@each_architecture
def test_no_kernel_spills_its_registers(architecture):
    spills = {
        describe(kernel): size for kernel in all_kernels(architecture) if (size := assembly.spilled_bytes(kernel))
    }
    assert not spills


@each_architecture
def test_every_kernel_fits_the_shared_memory_of_every_card(architecture):
    for kernel in all_kernels(architecture):
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES, describe(kernel)


@each_architecture
def test_gemv_keeps_a_load_of_each_row_in_flight(architecture):
    for kernel in named("_gemv", architecture):
        loop = assembly.streaming_loop(kernel)
        assert assembly.streamed_loads_in_flight(loop) == products.STREAMED_ROWS == 4, describe(kernel)


@each_architecture
def test_the_threads_of_gemv_do_not_wait_for_one_another_in_its_loop(architecture):
    for kernel in named("_gemv", architecture):
        loop = assembly.streaming_loop(kernel)
        assert not [opcode for opcode in loop if opcode.startswith(("BAR", "SHFL"))], describe(kernel)


@each_architecture
@pytest.mark.parametrize("name", ["_attend", "_multiply"])
def test_tensor_cores_work_while_the_next_tiles_are_copied(architecture, name):
    for kernel in named(name, architecture):
        assert "mma" in kernel.asm["ptx"], describe(kernel)
        assert min(assembly.copies_left_pending(kernel), default=0) > 0, describe(kernel)


@each_architecture
def test_the_sampler_takes_exact_logarithms(architecture):
    """Its noise needs them near 1, where the approximate instruction is poor."""
    for kernel in named("_sample", architecture):
        assert "lg2.approx" not in kernel.asm["ptx"]


@each_architecture
def test_float32_is_not_tf32(architecture):
    cases = [
        trial_case("attention", heads=4, kv_heads=2, dim=16, dtype=torch.float32),
        trial_case("experts", count=4, hidden=64, width=32, k=2, activation="gelu", tokens=[1], dtype=torch.float32),
    ]
    kernels = compile_cases(architecture, cases)
    assert {"_attend", "_multiply"} <= {kernel.name for kernel in kernels}
    assert not [kernel.name for kernel in kernels if "mma." in kernel.asm["ptx"]]
