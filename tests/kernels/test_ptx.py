"""The PTX of each Triton kernel gives its plain counterpart's result when it is executed, and a broken one does not."""

import re
from functools import cache
from inspect import getmodule
from unittest import mock

import pytest
import torch
from triton.runtime import JITFunction

from shardline.models.kernels.gpu import TRITON, attention
from tests.kernels.compiled import compiling_for
from tests.kernels.ptx.errors import MemoryFault, UnsupportedInstruction
from tests.kernels.ptx.launch import Schedule
from tests.kernels.trials import assert_agree, trial_case

pytestmark = [pytest.mark.kernels, pytest.mark.simulated_gpu]

DECODE_PROGRAMS = 2
"""So one single token has its keys split in two, and two tokens have theirs whole."""


def attention_case(**arguments):
    return trial_case("attention_over", kv_heads=1, **arguments)


# Prompts fill more than one tile, and loops run often enough to reuse each of their buffers in shared memory.
CASES = {
    "attention": attention_case(counts=[1, 34], lengths=[530, 140], heads=4, dim=128),
    "attention-window": attention_case(counts=[1, 9], lengths=[150, 170], heads=4, dim=256, window=100),
    "attention-cross": attention_case(counts=[1, 1, 23], lengths=[20, 300, 300], heads=3, dim=64, cross=True),
    "attention-float16": attention_case(counts=[1, 20], lengths=[200, 110], heads=1, dim=128, dtype=torch.float16),
    "rotation": trial_case("rotation", heads=15, kv_heads=2, dim=128, channels=128, interleaved=False),
    "rotation-partial": trial_case("rotation", heads=3, kv_heads=1, dim=72, channels=40, interleaved=True),
    "norm": trial_case("norm", width=576),
    "gated-silu": trial_case("gated", width=1040, activation="silu"),
    "gated-gelu": trial_case("gated", width=300, activation="gelu"),
    "experts-decode": trial_case("experts", count=2, hidden=528, width=48, k=2, activation="silu", tokens=[3]),
    "experts-prompt": trial_case("experts", count=2, hidden=272, width=48, k=2, activation="silu", tokens=[130]),
    "sampling": trial_case("sampling", vocabulary=4112, rows=3),
    "gemv": trial_case("product", inputs=2064, outputs=6, biased=True),
    "gemv-float16": trial_case("product", inputs=2064, outputs=6, biased=False, dtype=torch.float16),
    "fp8": trial_case("fp8_product", inputs=2064, outputs=16, biased=True),
}
RUNS = [(case, architecture) for architecture in (80, 90) for case in CASES if (case, architecture) != ("fp8", 80)]


def check(case, architecture, schedule, **options):
    """Execute a case and compare its results, and return the names of the kernels that ran."""
    with (
        mock.patch.object(attention, "DECODE_PROGRAMS", DECODE_PROGRAMS),
        compiling_for(architecture, schedule, **options) as kernels,
    ):
        assert_agree(CASES[case]())
    return {kernel.name for kernel in kernels}


check_once = cache(check)


@pytest.mark.parametrize("schedule", Schedule, ids=lambda schedule: schedule.name.lower())
@pytest.mark.parametrize(("case", "architecture"), RUNS)
def test_equals_its_counterpart(case, architecture, schedule):
    assert check_once(case, architecture, schedule)


@pytest.mark.parametrize(("architecture", "lacking"), [(80, {"_to_fp8"}), (90, set())])
def test_every_kernel_is_executed(architecture, lacking):
    modules = {getmodule(function) for function in TRITON.values()}
    sources = {
        name: value.src for module in modules for name, value in vars(module).items() if isinstance(value, JITFunction)
    }
    # The others are called by a kernel, and are compiled into it.
    launched = {name for name in sources if not re.search(rf"(?<!def )\b{name}\(", "".join(sources.values()))}
    cases = [case for case, each in RUNS if each == architecture]
    executed = set().union(*(check_once(case, architecture, Schedule.EARLY) for case in cases))
    assert executed == launched - lacking


def without(pattern):
    """Return an edit that removes what matches the pattern from a kernel's PTX."""
    return lambda ptx: re.sub(pattern, "", ptx)


BARRIERS = r"bar(rier)?\.(cta\.)?sync[^;]*;"
COPY_WAITS = r"cp\.async\.wait_group[^;]*;"
PRODUCT_WAITS = r"wgmma\.wait_group[^;]*;"
LOAD_MASKS = r"@%p\d+ (?=ld\.global)"


@pytest.mark.parametrize(
    ("case", "architecture", "removed", "schedule"),
    [
        pytest.param("gemv", 80, BARRIERS, Schedule.EARLY, id="gemv-barriers"),
        pytest.param("attention-float16", 90, BARRIERS, Schedule.LATE, id="attention-barriers"),
        pytest.param("attention-float16", 80, COPY_WAITS, Schedule.LATE, id="attention-copy-waits"),
        pytest.param("experts-decode", 90, COPY_WAITS, Schedule.LATE, id="experts-copy-waits"),
        pytest.param("attention-float16", 90, PRODUCT_WAITS, Schedule.LATE, id="attention-product-waits"),
    ],
)
def test_a_kernel_that_does_not_wait_is_noticed(case, architecture, removed, schedule):
    # If what is read too early is an address, it leads out of bounds.
    with pytest.raises((AssertionError, MemoryFault), match=r"relative error|out-of-bounds"):
        check(case, architecture, schedule, edit=without(removed))


def test_an_access_out_of_bounds_is_noticed():
    with pytest.raises(MemoryFault, match="out-of-bounds access to global memory"):
        check("gemv", 80, Schedule.EARLY, edit=without(LOAD_MASKS))


def test_a_misaligned_access_is_noticed():
    def shift_vector_loads(ptx):
        return re.sub(r"(ld\.global\S*\.v4.*\+ )0 \]", r"\g<1>2 ]", ptx)

    with pytest.raises(MemoryFault, match="misaligned access of 16 bytes"):
        check("gemv", 80, Schedule.EARLY, edit=shift_vector_loads)


def test_an_unknown_opcode_is_named():
    with pytest.raises(UnsupportedInstruction, match=r"`tanh` in `tanh\.approx\.f32 %r1, %r2` has no handler"):
        check("gemv", 80, Schedule.EARLY, edit=lambda ptx: ptx.replace("ret;", "tanh.approx.f32 %r1, %r2; ret;"))
