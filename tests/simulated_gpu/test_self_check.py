"""A fast path that fails on one rank is given up on all, and the answers stay right."""

import pytest

from tests.simulated_gpu.machine import Machine
from tests.support.workload import assert_same_answers

pytestmark = pytest.mark.simulated_gpu

ROUND = "sampling and penalties"
DIFFERED = "on rank 1 it differed from the plain form"


@pytest.mark.parametrize(
    ("fault", "family", "fast_path", "cause", "keeps_graphs"),
    [
        ("attention_misses_its_last_key", "llava", "the Triton kernel paged_attention", DIFFERED, False),
        ("norm_does_not_compile", "llava", "the Triton kernel add_rms_norm", "on rank 1 it raised RuntimeError", True),
        ("keys_are_stored_one_slot_late", "llava", "the Triton kernel rotate_and_store", DIFFERED, True),
        ("gemv_drops_an_output", "llava", "the Triton kernel gemv", DIFFERED, True),
        ("sampler_ignores_its_noise", "llava", "the Triton kernel sample", DIFFERED, True),
        ("tower_is_not_rotated", "qwen3_vl", "the Triton kernel rotate", DIFFERED, True),
        ("experts_give_nans", "qwen3_vl_moe", "the Triton kernel experts", DIFFERED, False),
        ("value_read_in_a_graph", "llava", "CUDA graphs", "on rank 1 it raised RuntimeError", False),
        ("graph_replays_stale_positions", "llava", "CUDA graphs", "it differed from the plain form", False),
        ("symmetric_memory_cannot_be_shared", "llava", "symmetric memory", "on rank 1 it raised RuntimeError", True),
        ("symmetric_sum_is_doubled", "llava", "symmetric memory", DIFFERED, True),
    ],
)
def test_a_failed_fast_path_is_replaced(fault, family, fast_path, cause, keeps_graphs, serve, on_cpu):
    machine = Machine(gpus=2, fault=fault, faulty_gpu=1, allows_syncs=True)
    outcome = serve(machine, family, only=[ROUND], dtype="float32", tp=2)
    assert list(outcome.fallbacks) == [fast_path]
    assert cause in outcome.fallbacks[fast_path]
    assert_same_answers(outcome.answers[ROUND], on_cpu(family)[ROUND])
    # These counts are rank 0's, on which nothing failed.
    assert bool(outcome.in_steps["graph replay"]) == keeps_graphs
    assert bool(outcome.in_steps["one-shot all_reduce"]) == (fast_path != "symmetric memory")
    assert bool(outcome.in_steps["_sample"]) == (fast_path != "the Triton kernel sample")


def test_a_failed_fp8_product_is_replaced(serve):
    sound = serve(Machine(), "llava", only=[ROUND], quantize="fp8")
    mended = serve(Machine(fault="fp8_product_ignores_its_scales"), "llava", only=[ROUND], quantize="fp8")
    assert (list(sound.fallbacks), list(mended.fallbacks)) == ([], ["the Triton kernel fp8_matmul"])
    assert sound.in_steps["_to_fp8"] > 0 == mended.in_steps["_to_fp8"]
    # The plain product rounds its sums differently, so only the first tokens, which no error has led astray, compare.
    firsts = [[answer[0][1] for answer in outcome.answers[ROUND]] for outcome in (mended, sound)]
    assert firsts[0] == pytest.approx(firsts[1], abs=0.5)


def test_every_fast_path_has_a_switch(serve, on_cpu):
    switches = {"triton_kernels": False, "symmetric_memory": False}
    outcome = serve(Machine(gpus=2, allows_syncs=True), "llava", dtype="float32", tp=2, **switches)
    assert "PyTorch kernels; no CUDA graphs; collectives over NCCL" in outcome.summary
    assert not [name for name in outcome.at_start + outcome.in_steps if name.startswith(("_attend", "one-shot"))]
    for name, answers in outcome.answers.items():
        assert_same_answers(answers, on_cpu("llava")[name])
    assert not serve(Machine(), "llava", only=[ROUND], cuda_graphs=False).in_steps["graph replay"]
