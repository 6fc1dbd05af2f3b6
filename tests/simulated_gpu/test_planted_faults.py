"""The simulation notices each kind of mistake that it is there to catch."""

import pytest

from tests.simulated_gpu.machine import Machine
from tests.support.workload import assert_same_answers

pytestmark = pytest.mark.simulated_gpu


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("pixels_left_on_the_host", "same device"),
        ("tensor_made_without_a_device", "same device"),
        ("value_read_in_a_step", "a step waited for the device: _local_scalar_dense"),
        ("blocking_copy_in_a_step", "a step waited for the device: a blocking copy to the GPU"),
        ("kernel_variant_left_out_of_the_start", "a step would stall to compile _gated"),
    ],
)
def test_a_mistake_raises(fault, complaint, serve):
    with pytest.raises((AssertionError, RuntimeError), match=complaint):
        serve(Machine(fault=fault), "llava", dtype="float32")


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("host_pointer_given_to_triton", "cannot be accessed from Triton"),
        ("value_read_in_a_graph", "not permitted when stream is capturing"),
    ],
)
def test_a_mistake_in_a_fast_path_shows_as_a_fallback(fault, complaint, serve):
    (cause,) = serve(Machine(fault=fault), "llava", only=[], dtype="float32").fallbacks.values()
    assert complaint in cause


def test_a_wrong_answer_differs_from_the_cpus(serve, on_cpu):
    outcome = serve(Machine(fault="steps_lose_their_positions"), "llava", only=["text alone"], dtype="float32")
    with pytest.raises(AssertionError):
        assert_same_answers(outcome.answers["text alone"], on_cpu("llava")["text alone"])
